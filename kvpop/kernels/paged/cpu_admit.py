"""Who takes which slot, on CPU. Only positions and priorities move here; keys and values follow later."""

from typing import Any, NamedTuple

import numpy as np

from kvpop.kernels.cpu_compile import compiled, inlined
from kvpop.kernels.draws import FIRST_MULTIPLIER, SECOND_MULTIPLIER
from kvpop.kernels.paged.spec import EMPTY

EVICTED = -1
_NEVER = 2**31 - 1


class Rule(NamedTuple):
    """All that a head's contest depends on. With no dtype in it, the contest compiles once."""

    window: int
    sliding_window: int
    seen: int
    protected: int
    gated: bool
    stream: int  # -1 if priorities decide


class Tournament(NamedTuple):
    """A tree over the slots after the ring. A node has the worse of its children's slots, so node 1 has the worst."""

    standings: np.ndarray
    ages: np.ndarray
    nodes: np.ndarray


@compiled
def admit_tokens(
    rule: Rule,
    priorities: np.ndarray,
    positions: np.ndarray,
    arriving: np.ndarray,
    delay: int,
    old_ends: np.ndarray,
    new_ends: np.ndarray,
) -> None:
    """Let one token in for each of the `arriving` priorities, which belong to the tokens `delay` earlier.

    Fills in, for each slot's old token and each new one, how many of the call's queries precede its eviction.
    """
    window = rule.window
    sliding_window = rule.sliding_window
    seen = rule.seen
    count = len(arriving)
    if seen == 0:
        positions[:] = EMPTY
    for slot in range(min(len(positions), seen)):
        old_ends[slot] = (
            0 if positions[slot] == EMPTY else max(0, min(count, positions[slot] + sliding_window - seen))
        )
    for index in range(count):
        new_ends[index] = min(count, index + sliding_window)

    stop = min(len(positions), seen + count)
    kept = positions[window:stop]
    kept_priorities = priorities[window:stop]
    tournament = _new_tournament(rule, kept_priorities, kept)
    # The slot whose token goes out of sight at each query.
    expiring = np.full(count, EVICTED)
    for slot in range(len(kept) if sliding_window < seen + count else 0):
        if kept[slot] != EMPTY and 0 <= kept[slot] + sliding_window - seen < count:
            expiring[kept[slot] + sliding_window - seen] = slot

    for index in range(count):
        now = seen + index
        due = expiring[index]
        if due != EVICTED and kept[due] == now - sliding_window:
            _enter(tournament, rule, due, kept_priorities[due], kept[due], now)
        ring = now % window
        joiner = positions[ring]
        priority = priorities[ring]
        if joiner != EMPTY:
            slot = _contest(tournament, rule, kept, priority, joiner, now)
            loser = joiner if slot == EVICTED else kept[slot]
            if loser >= seen:
                new_ends[loser - seen] = min(new_ends[loser - seen], index)
            elif loser != EMPTY:
                source = loser % window if loser >= seen - window else window + slot
                old_ends[source] = min(old_ends[source], index)
            if slot != EVICTED:
                kept[slot] = joiner
                kept_priorities[slot] = priority
                _enter(tournament, rule, slot, priority, joiner, now)
                if joiner + sliding_window - seen < count:
                    expiring[joiner + sliding_window - seen] = slot
        positions[ring] = now
        priorities[ring] = 0
        if now >= delay:
            priorities[(now - delay) % window] = arriving[index]


@compiled
def admit_token(
    rule: Rule, priorities: np.ndarray, positions: np.ndarray, arriving: float, delay: int
) -> int:
    """Do as `admit_tokens` for one token, for which a tournament is not worth building.

    Returns the slot that the token leaving the ring has won, or `EVICTED`.
    """
    now = rule.seen
    window = rule.window
    if now == 0:
        positions[:] = EMPTY
    ring = now % window
    joiner = positions[ring]
    stop = min(len(positions), now + 1)
    slot = EVICTED
    if joiner != EMPTY:
        slot = _lone_contest(rule, priorities[window:stop], positions[window:stop], priorities[ring], joiner)
    if slot != EVICTED:
        slot += window
        positions[slot] = joiner
        priorities[slot] = priorities[ring]
    positions[ring] = now
    priorities[ring] = 0
    if now >= delay:
        priorities[(now - delay) % window] = arriving
    return slot


@inlined
def _lone_contest(rule: Rule, priorities: np.ndarray, kept: np.ndarray, priority: float, joiner: int) -> int:
    """Do as `_contest`, with one pass over the slots."""
    safe = joiner < rule.protected
    if len(kept) == 0 or (rule.gated and priority < 0 and not safe):
        return EVICTED
    oldest_visible = max(0, rule.seen - rule.sliding_window + 1)
    worst = 0
    lowest = np.inf
    oldest = _NEVER
    for slot in range(len(kept)):
        position = kept[slot]
        standing = (
            -np.inf
            if position < oldest_visible
            else np.inf
            if position < rule.protected
            else priorities[slot]
        )
        if standing <= lowest:
            age = EMPTY if rule.gated else position
            if standing < lowest or age < oldest:
                worst = slot
                lowest = standing
                oldest = age
    if lowest == -np.inf:
        return worst
    if rule.stream >= 0:
        return _lowest_draw(rule, kept, joiner, rule.seen)
    return worst if safe or priority >= lowest else EVICTED


@inlined
def _contest(
    tournament: Tournament, rule: Rule, kept: np.ndarray, priority: float, joiner: int, now: int
) -> int:
    """Return the slot that `joiner` wins, or `EVICTED`."""
    safe = joiner < rule.protected
    worst: Any = np.int64(tournament.nodes[1])
    if len(kept) == 0 or (rule.gated and priority < 0 and not safe):
        return EVICTED
    if tournament.standings[worst] == -np.inf:
        return worst
    if rule.stream >= 0:
        return _lowest_draw(rule, kept, joiner, now)
    return worst if safe or priority >= tournament.standings[worst] else EVICTED


@compiled
def _new_tournament(rule: Rule, priorities: np.ndarray, positions: np.ndarray) -> Tournament:
    leaves = 1
    while leaves < len(positions):
        leaves *= 2
    tournament = Tournament(
        standings=np.full(leaves, np.inf), ages=np.full(leaves, _NEVER), nodes=np.empty(2 * leaves, np.uint32)
    )
    for slot in range(len(positions)):
        _rate(tournament, rule, slot, priorities[slot], positions[slot], rule.seen)
    for slot in range(leaves):
        tournament.nodes[leaves + slot] = slot
    for node in range(leaves - 1, 0, -1):
        _play(tournament, np.uint64(node))
    return tournament


@inlined
def _enter(tournament: Tournament, rule: Rule, slot: int, priority: float, position: int, now: int) -> None:
    _rate(tournament, rule, slot, priority, position, now)
    node = (len(tournament.ages) + slot) // 2
    while node:
        _play(tournament, np.uint64(node))
        node //= 2


@inlined
def _rate(tournament: Tournament, rule: Rule, slot: int, priority: float, position: int, now: int) -> None:
    free = position < max(0, now - rule.sliding_window + 1)
    tournament.standings[slot] = -np.inf if free else np.inf if position < rule.protected else priority
    # Under a gate the first free slot is taken, so that the filled ones count the most ever held.
    tournament.ages[slot] = EMPTY if rule.gated else position


@inlined
def _play(tournament: Tournament, node: np.uint64) -> None:
    standings = tournament.standings
    ages = tournament.ages
    nodes = tournament.nodes
    left = nodes[node + node]
    right = nodes[node + node + np.uint64(1)]
    tied = standings[right] == standings[left]
    worse = (standings[right] < standings[left]) | (tied & (ages[right] < ages[left]))
    nodes[node] = right if worse else left


@compiled
def _lowest_draw(rule: Rule, kept: np.ndarray, joiner: int, now: int) -> int:
    """Find the lowest of `random_draws`. The slot rides below the draw: a minimum vectorises, an argmin does not."""
    round_key = _mix(_mix(np.uint32(now ^ rule.stream)) ^ np.uint32(rule.stream >> 32))
    lowest = _draw(round_key, joiner, rule.protected) << 30 | len(kept)
    for slot in range(len(kept)):
        lowest = min(lowest, _draw(round_key, kept[slot], rule.protected) << 30 | slot)
    slot = lowest & (2**30 - 1)
    return EVICTED if slot == len(kept) else slot


@inlined
def _draw(round_key: np.uint32, position: int, protected: int) -> Any:
    return 2**32 if position < protected else np.int64(_mix(round_key ^ _mix(np.uint32(position))))


@inlined
def _mix(bits: np.uint32) -> np.uint32:
    bits = np.uint32(np.uint32(bits ^ (bits >> 16)) * np.uint32(FIRST_MULTIPLIER))
    mixed = np.uint32(np.uint32(bits ^ (bits >> 15)) * np.uint32(SECOND_MULTIPLIER))
    return np.uint32(mixed ^ (mixed >> 15))
