"""Which request has which page, and which pages are kept for later requests. This file needs no vLLM.

A page cannot be wound back, since evicted tokens are gone. So a request can only go on from a page whose whole text
it begins with. A finished request leaves such a page. Others are snapshots: copies that are made as a prompt passes
the end of its system message, the place where it parts from another, and the start of its reply.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvpop.serving.history import History, Resemblance, Text, Turn
from kvpop.serving.idle import IdlePage, IdlePages, Worth

# To read fewer tokens again costs less than the step and the copy that a snapshot takes.
_LEAST_SAVING = 32


class Arrival(NamedTuple):
    """A request's prompt, as the ledger sees it."""

    text: Text
    protected: int
    system_length: int
    """How many leading tokens other conversations are likely to share."""
    reply_start: int
    """How many a later turn is sure to repeat."""
    longest_hit: int
    """The most that it may take from a page. It must read at least its last token, to get the next."""

    def as_turn(self, text: Text) -> Turn:
        return Turn(text, self.reply_start, self.protected)


@dataclass(eq=False)
class Visit:
    """One request's stay in a page."""

    prompt: Arrival
    source: IdlePage | None = None
    resemblance: Resemblance = field(default_factory=Resemblance)
    snapshots: dict[int, bool] = field(default_factory=dict)
    """The lengths at which one is still due, and whether it will be shared."""
    page: int = 0

    @property
    def hit(self) -> int:
        return len(self.source.text) if self.source else 0

    def until_snapshot(self, position: int, count: int) -> int:
        """Shorten a chunk of `count` tokens from `position`, so that it ends where a snapshot is due."""
        return min([count, *(length - position for length in self.snapshots if length > position)])


class Counts(NamedTuple):
    """Pages now, and prompt tokens since the start."""

    in_use: int
    idle: int
    free: int
    read: int
    new: int


class Ledger:
    """Hands out the pages of these `numbers`. A running request has just one, so none is ever preempted for memory."""

    def __init__(self, numbers: range, reuses: bool) -> None:
        self.visits: dict[str, Visit] = {}
        self._reuses = reuses
        self._idle = IdlePages(numbers)
        self._history = History()
        self._promising: set[Visit] = set()
        # Sources by their targets. All are made together, before the next step.
        self._copies: dict[int, int] = {}
        self._read = 0
        self._new = 0

    def counts(self) -> Counts:
        return Counts(len(self.visits), len(self._idle), len(self._idle.free), self._read, self._new)

    def plan(self, prompt: Arrival) -> Visit:
        """Say where a request would start and take snapshots, if it were admitted now. It changes nothing."""
        visit = Visit(prompt, resemblance=self._history.compare(prompt.text))
        if not self._reuses:
            return visit
        visit.source = next(self._sources(prompt), None)
        shared, earlier_turn = visit.resemblance
        if prompt.reply_start > max(visit.hit, _LEAST_SAVING):
            visit.snapshots[prompt.reply_start] = False
        start = visit.hit
        for length in sorted([prompt.system_length, 0 if earlier_turn else shared]):
            if start + _LEAST_SAVING <= length < len(prompt.text):
                visit.snapshots[length] = True
                start = length
        return visit

    def should_wait(self, visit: Visit) -> bool:
        """Say whether a running request is about to take a snapshot that this one could start from."""
        prompt = visit.prompt
        for other in self._promising:
            for length in other.snapshots:
                saves = visit.hit + _LEAST_SAVING <= length <= prompt.longest_hit
                alike = min(prompt.protected, length) == min(other.prompt.protected, length)
                if saves and alike and prompt.text.begins_with(other.prompt.text.first(length)):
                    other.snapshots[length] = True
                    return True
        return False

    def admit(self, name: str, visit: Visit) -> bool:
        """Give a page to a request that was just planned. Returns False if all are in use."""
        page = self._page_from(visit, visit.source) if visit.source else self._idle.take_any(Worth.EXPECTED)
        if page is None:
            return False
        visit.page = page
        self.visits[name] = visit
        if visit.snapshots:
            self._promising.add(visit)
        self._note_arrival(visit)
        return True

    def reach(self, name: str, position: int) -> None:
        """Take a snapshot if one is due. Call it when a request that has read so many tokens is about to go on."""
        visit = self.visits[name]
        if position not in visit.snapshots:
            return
        is_shared = visit.snapshots.pop(position)
        if not visit.snapshots:
            self._promising.remove(visit)
        worth = Worth.FALLBACK if self._history.replies_come_back and not is_shared else Worth.EXPECTED
        copy = self._copy(visit.page, worth)
        if copy is not None:
            prompt = visit.prompt
            self._idle.add(IdlePage(copy, prompt.text.first(position), prompt.protected, worth, is_shared))

    def release(self, name: str, text: Text | None) -> None:
        """Take back a request's page, which holds `text`. None is for one whose tokens are not known."""
        visit = self.visits.pop(name)
        self._promising.discard(visit)
        prompt = visit.prompt
        if text is not None and len(text) >= len(prompt.text):
            self._history.add(prompt.as_turn(text), prompt.as_turn(prompt.text))
        if not text or not self._reuses:
            self._idle.free.append(visit.page)
            return
        is_expected = self._history.replies_come_back or len(text) <= prompt.reply_start
        worth = Worth.EXPECTED if is_expected else Worth.FALLBACK
        self._idle.add(IdlePage(visit.page, text, prompt.protected, worth))

    def take_copies(self) -> list[tuple[int, int]]:
        """Return the sources and targets of the copies to make before the next step. No page is both."""
        copies = [(source, target) for target, source in self._copies.items()]
        self._copies.clear()
        return copies

    def forget(self) -> None:
        self._idle.clear()
        self._history = History()

    def _sources(self, prompt: Arrival) -> Iterator[IdlePage]:
        return self._idle.prefixes_of(prompt.text.first(prompt.longest_hit), prompt.protected)

    def _page_from(self, visit: Visit, source: IdlePage) -> int:
        """Return a page that holds what `source` does: a copy if one can be afforded, or else `source` itself."""
        asks_again = visit.hit >= visit.prompt.reply_start
        stays_useful = source.is_shared or asks_again
        self._rank_earlier_pages(visit.prompt, source)
        self._idle.use(source, Worth.EXPECTED if stays_useful else Worth.PASSED)
        copy = self._copy(source.number, source.worth)
        return self._idle.take(source) if copy is None else copy

    def _rank_earlier_pages(self, prompt: Arrival, source: IdlePage) -> None:
        """A conversation's own earlier pages are passed. The one that it shares with others is still in demand."""
        earlier = [page for page in self._sources(prompt) if page is not source]
        for page in earlier:
            if not page.is_shared and page.worth > Worth.PASSED:
                self._idle.use(page, Worth.PASSED)
        if shared := [page for page in earlier if page.is_shared]:
            self._idle.use(shared[-1], Worth.EXPECTED)

    def _copy(self, source: int, most: Worth) -> int | None:
        """Copy a page over one whose worth is at `most` this, if there is one, and return that one's number."""
        target = self._idle.take_any(most, but={source, *self._copies.values()})
        if target is not None:
            # The source may itself be a copy that is still to be made.
            self._copies[target] = self._copies.get(source, source)
        return target

    def _note_arrival(self, visit: Visit) -> None:
        prompt = visit.prompt
        shared, earlier = visit.resemblance
        self._read += len(prompt.text) - visit.hit
        self._new += len(prompt.text) - shared
        if earlier and prompt.reply_start > earlier.reply_start:
            protects_alike = prompt.protected == earlier.protected
            self._history.note_outcome(earlier, protects_alike and prompt.text.begins_with(earlier.text))
        self._history.add(prompt.as_turn(prompt.text), earlier)
