"""Feeds an attached model through one batch of sequences: masks and padding stop here."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvpop.cache import Batch
from kvpop.cache.history import Rows
from kvpop.cache.sequences import BoundPlan, Sequences
from kvpop.errors import KvpopError
from kvpop.hf import conversation
from kvpop.hf.attachment import Attachment
from kvpop.hf.first_prompts import FirstPrompts, unpadded
from kvpop.hf.identity import WeightsState, weights_state
from kvpop.hf.linear import continuing
from kvpop.hf.routing import real_tokens, routing_arguments
from kvpop.policy.budget import SYSTEM

_NOT_CONTINUED = (
    "The tokens given to generate(), or their attention mask, do not go on from those that the cache has read. Pass "
    "the whole text, from its first token on, or call cache.reset() to start another."
)


class State(Enum):
    READY = auto()
    """It holds nothing, or text that it was given to read."""
    REPLIED = auto()
    """Its last call was `generate`, which may have been cancelled between two tokens."""
    WRITING = auto()
    """Some layers have tokens that others lack. Found outside a call, it means that one stopped half-way."""


class Session:
    """The state behind one `FixedCache`. Others may read its attributes; only its own methods write them."""

    def __init__(self, attachment: Attachment) -> None:
        self.attachment = attachment
        self.plan = attachment.plan
        """That of the attach block, or of the file that was loaded last."""
        self.state = State.READY
        self.sequences: Sequences | None = None
        self.snapshot: Sequences | None = None
        """The sequences as they were near the end of the last prompt, for a conversation whose history gets edited."""
        self._spare: Sequences | None = None
        self._first = FirstPrompts()
        self._weights: WeightsState | None = None
        """The model's, when the sequences began."""
        self._generating = False
        self._in_call = False
        self._has_fed = False
        self._lock = threading.RLock()

    @property
    def columns(self) -> int:
        """Tokens and padding that each row has seen."""
        return int(self.sequences.rows.columns[0]) if self.sequences else 0

    @contextmanager
    def alone(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise KvpopError("Another thread is using this cache. Give each its own, from cache.fork().")
        try:
            yield
        finally:
            self._lock.release()

    def check_whole(self) -> None:
        if self.state is State.WRITING:
            raise KvpopError("An earlier call stopped half-way through its tokens. Call cache.reset().")

    # Replacing what it holds.

    def reset(self) -> None:
        self.forget(self.attachment.plan)

    def forget(self, plan: BoundPlan) -> None:
        """Hold nothing, and begin the next call under this `plan`."""
        with self.alone():
            spare = self.sequences or self._spare
            self.replace(None, plan)
            self._spare = spare

    def replace(self, sequences: Sequences | None, plan: BoundPlan) -> None:
        with self.alone():
            self.sequences = sequences
            self.plan = plan
            self.state = State.READY
            self.snapshot = None
            self._spare = None
            self._first = FirstPrompts()
            self._weights = weights_state(self.attachment.model) if sequences else None

    def fork(self) -> "Session":
        twin = Session(self.attachment)
        with self.alone():
            self.check_whole()
            twin.replace(self.sequences.select() if self.sequences else None, self.plan)
            twin.state = self.state
            twin._first = self._first
            twin._weights = self._weights
        return twin

    def reorder(self, index: Tensor) -> None:
        """Make the sequences at `index` the new rows."""
        with self.alone():
            if not self.sequences:
                return
            if len(self.sequences) == len(index):
                self.sequences.reorder(index)
                return
            self.sequences = self.sequences.select(index)
            if self.snapshot and not self.attachment.affords(self.sequences, self.snapshot):
                self.snapshot = self.snapshot.on_disk()

    def _start(self, plan: BoundPlan, rows: Rows, room: int, dtype: torch.dtype) -> None:
        """Begin blank sequences. They reuse the last ones' pages if they can, whose addresses a CUDA graph holds."""
        spare = self.sequences or self._spare
        self.replace(None, self.plan)
        self._weights = weights_state(self.attachment.model)
        if spare and spare.can_restart(plan, rows, room, dtype):
            spare.restart(plan, rows, room)
            self.sequences = spare
        else:
            # The old pages are freed before the new are made.
            del spare
            self.sequences = Sequences(plan, rows, room, dtype)

    # What `generate` does before transformers' own runs.

    @contextmanager
    def generating(self) -> Iterator[None]:
        with self.alone():
            before = self._generating
            self._generating = True
            try:
                yield
            finally:
                self._generating = before

    def resume(self, input_ids: Tensor, real: Tensor) -> bool:
        """Give each row of a whole conversation a state that it continues: the cache's, the snapshot's, or a blank one.

        Returns whether it went back within the same conversation.
        """
        if self.sequences is None:
            return False
        same_weights = self._weights == weights_state(self.attachment.model)
        if same_weights and self._continue(input_ids, real):
            return False
        lengths = self._prompt_lengths(input_ids, real)
        protected = self._protected(input_ids, real, lengths)
        is_later_turn = lengths != real.sum(1).tolist()
        first = self._first if is_later_turn else self._first_prompts(input_ids, real)
        rewound = same_weights and self._rewind(input_ids, real, protected)
        was_edited = rewound or self._restart(input_ids, real, protected)
        self._first = first
        return was_edited and same_weights

    def resume_unseen(self, real: Tensor) -> None:
        """As `resume`, when only the new tokens are given, with the mask `real` of the whole conversation."""
        self.check_whole()
        self._check_weights()
        if self.sequences is None or not self._continue(None, real):
            raise KvpopError(_NOT_CONTINUED)

    def _continue(self, input_ids: Tensor | None, real: Tensor) -> bool:
        assert self.sequences is not None
        seen = self.sequences.rows
        # Half of a protected prompt has the protection of the whole, which another prompt must not inherit.
        has_half_prompt = (seen.lengths < seen.protected) & (seen.protected > self.plan.budget.protected(0))
        if self.state is State.WRITING or has_half_prompt.any():
            return False
        rows = conversation.continued_rows(self.sequences, input_ids, real)
        if rows is not None and rows.tolist() != list(range(len(self.sequences))):
            self.sequences = self.sequences.select(rows)
        return rows is not None

    def _rewind(self, input_ids: Tensor, real: Tensor, protected: list[int]) -> bool:
        snapshot = self.snapshot
        rows = None if snapshot is None else conversation.continued_rows(snapshot, input_ids, real)
        if snapshot is None or rows is None or snapshot.rows.protected.cpu()[rows].tolist() != protected:
            return False
        # The old pages are freed before the new are made.
        self.sequences = None
        self.sequences = snapshot.select(rows)
        self.state = State.READY
        return True

    def _restart(self, input_ids: Tensor, real: Tensor, protected: list[int]) -> bool:
        """Begin blank sequences for these rows. Returns whether they are edits of the conversations that were held."""
        assert self.sequences is not None
        seen = self.sequences.rows
        edited = conversation.edited_rows(self.sequences, input_ids, real)
        is_shorter = real.sum(1).max() < seen.lengths.min()
        if edited is None and is_shorter and self.state is State.READY:
            # Most likely a question without its document, which would be lost.
            raise KvpopError(_NOT_CONTINUED)
        rows = Rows.before(input_ids, real, protected)
        if edited is not None:
            earlier = seen.select(edited, real.device)
            rows = rows._replace(
                opening_lengths=earlier.opening_lengths, opening_checksums=earlier.opening_checksums
            )
        self._start(self.attachment.with_current_adapter(self.plan), rows, max(protected), self._dtype())
        return edited is not None

    def _protected(self, input_ids: Tensor | None, real: Tensor, prompt_lengths: list[int]) -> list[int]:
        """Count each row's leading tokens that are never evicted."""
        budget = self.plan.budget
        if budget.protect_prompt != SYSTEM:
            return [budget.protected(length) for length in prompt_lengths]
        if input_ids is None:
            raise KvpopError(
                'protect_prompt="system" finds the system message by its tokens, and this prompt is embeddings. Give '
                "input_ids, or give protect_prompt a count of leading tokens."
            )
        marks = self.attachment.chat_marks
        return [budget.protected(marks.system_length(tokens)) for tokens in unpadded(input_ids, real)]

    def _prompt_lengths(self, input_ids: Tensor, real: Tensor) -> list[int]:
        """Return what counts as each row's prompt: its conversation's first, or else all of it."""
        if not self._first.prompts:
            return real.sum(1).tolist()
        return [self._first.length_for(tokens) or len(tokens) for tokens in unpadded(input_ids, real)]

    def hand_over(self, columns: int, take_snapshot: bool) -> None:
        """Let transformers feed a prompt from this column on."""
        assert self.sequences is not None
        self.sequences.rows.columns.fill_(columns)
        self.snapshot = None
        if take_snapshot:
            fits = self.attachment.affords(self.sequences, self.sequences)
            self.snapshot = self.sequences.select() if fits else self.sequences.on_disk()

    def note_replies(self, output: Tensor, prompt: Tensor, real: Tensor, stops: Collection[int]) -> None:
        """Take note of what `generate` returned for the `prompt`."""
        if self._first.prompts and self._first.prompts == unpadded(prompt, real):
            self._first = self._first.answered(output[:, prompt.shape[1] :], stops)

    # Feeding tokens.

    @contextmanager
    def one_call(self, input_ids: Tensor | None, real: Tensor) -> Iterator[None]:
        """However these tokens `[b, T]` are chunked, they are the prompt if they are the first."""
        with self.all_or_nothing():
            if self.sequences is None:
                self._start_with_prompt(input_ids, real)
            yield

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Make sure that nothing builds on a call that raised, once it had fed tokens whose results are lost."""
        if self._in_call:
            yield
            return
        with self.alone():
            was_empty = self.sequences is None
            self._has_fed = False
            self._in_call = True
            try:
                self._check_weights()
                yield
            except BaseException:
                # A reply may be cancelled between any two tokens: the next `generate` sees for itself what is held.
                if not self._generating and was_empty:
                    self.replace(None, self.plan)
                elif not self._generating and self._has_fed:
                    self.state = State.WRITING
                raise
            finally:
                self._in_call = False

    def _check_weights(self) -> None:
        if self.sequences and self._weights != weights_state(self.attachment.model):
            raise KvpopError(
                "The model's adapter or weights have changed since this cache was filled. Switch back, or call "
                "cache.reset(), or give generate() the whole conversation, which it then reads again."
            )

    def _start_with_prompt(self, input_ids: Tensor | None, real: Tensor) -> None:
        protected = self._protected(input_ids, real, real.sum(1).tolist())
        rows = Rows.before(input_ids, real, protected)
        self._start(self.attachment.with_current_adapter(self.plan), rows, max(protected), self._dtype())
        self._first = self._first_prompts(input_ids, real)

    def _first_prompts(self, input_ids: Tensor | None, real: Tensor) -> FirstPrompts:
        if input_ids is None or self.plan.budget.protect_prompt is not True:
            return FirstPrompts()
        return FirstPrompts(unpadded(input_ids, real))

    def _dtype(self) -> torch.dtype:
        model = self.attachment.model
        autocasts = torch.is_autocast_enabled(model.device.type)
        return torch.get_autocast_dtype(model.device.type) if autocasts else model.dtype

    def forward(self, decoder: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make one call of the model's decoder, with its layers' attention sent through the pages."""
        input_ids = args[0] if args else kwargs.get("input_ids")
        inputs = kwargs["inputs_embeds"] if input_ids is None else input_ids
        input_ids = kwargs.get("kvpop_input_ids", input_ids)
        rows, width = inputs.shape[:2]
        mask = real_tokens(kwargs.get("attention_mask"), rows, width)
        real = torch.ones(rows, width, dtype=torch.bool, device=inputs.device) if mask is None else mask
        with nullcontext() if torch.compiler.is_compiling() else self.alone():
            self._check_rows(rows, width)
            positions = self._positions(kwargs.get("position_ids"), real)
            with nullcontext() if self.sequences else self.one_call(input_ids, real):
                sequences = self.sequences
                assert sequences is not None
                padded = mask is not None and (width == 1 or not mask.all())
                # Each row's real tokens move to its front, so that they are one range.
                order = (~real).argsort(dim=1, stable=True) if padded and width > 1 else None
                batch = sequences.batch(width, real.sum(1) if padded else None)
                attend = partial(_attend, sequences, batch, order)
                recur = partial(continuing, list(sequences.linear.values()), real)
                self.state = State.WRITING
                output = decoder(*args, **kwargs | routing_arguments(attend, positions, recur))
                sequences.rows.advance(input_ids, real)
                self._has_fed = True
                self.state = State.REPLIED if self._generating else State.READY
        return output

    def _check_rows(self, rows: int, width: int) -> None:
        self.check_whole()
        if width == 0:
            raise KvpopError("The model was called with no tokens. Pass at least one.")
        if not self.sequences or len(self.sequences) == rows:
            return
        copies, left_over = divmod(rows, len(self.sequences))
        if not self._generating or left_over:
            raise KvpopError(
                f"The cache holds {len(self.sequences)} sequences and this call has {rows}. "
                "Call cache.reset() before a new batch."
            )
        # transformers has repeated each row, for beams or several replies.
        self.sequences = self.sequences.select(torch.arange(rows) // copies)

    def _positions(self, given: Tensor | None, real: Tensor) -> Tensor:
        """Positions count each row's real tokens, unless the caller gives its own. They wrap round as in `Rope`."""
        seen = self.sequences.rows.lengths[:, None] if self.sequences else 0
        expected = (real.cumsum(1) + (seen - 1)).clamp(min=0)
        # Reading a decoding step's positions would make the host wait for the device.
        may_read = real.shape[1] > 1 or not (
            self._generating or real.is_cuda or torch.compiler.is_compiling()
        )
        if given is not None and may_read and self.sequences and ((given < expected) & real).any():
            raise KvpopError(
                f"This call feeds positions that the cache has already seen (it has {self.columns} tokens). "
                "Feed only the new tokens, or call cache.reset() to start again."
            )
        positions = expected if given is None else given
        if self.attachment.rope_limit is not None:
            self.attachment.check_length(int(positions.max()) + 1)
        rope = self.plan.attention[0].rope
        return positions if rope is None else positions - expected // rope.period * rope.period


def _attend(
    sequences: Sequences,
    batch: Batch,
    order: Tensor | None,
    layer: int,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    hidden: Tensor | None,
    _: object,
) -> Tensor:
    """Be a `routing.Attend`. `order` `[b, T]` lists each row's columns, the real ones first."""
    rows = len(keys)
    width = keys.shape[2]
    index = (
        None if order is None else (torch.arange(rows, device=query.device)[:, None], order.to(query.device))
    )

    def flat(tokens: Tensor) -> Tensor:
        return (tokens if index is None else tokens[index]).flatten(0, 1)

    # transformers may give a borrower only the last queries, whose logits are asked for.
    skipped = width - query.shape[2]
    flat_query = flat((functional.pad(query, (0, 0, skipped, 0)) if skipped else query).transpose(1, 2))
    engine = sequences.engine(layer)
    if hidden is None:
        out = engine.attend_borrowed(layer, flat_query, batch)
    else:
        flat_keys = flat(keys.transpose(1, 2))
        flat_values = flat(values.transpose(1, 2))
        out = engine.attend(layer, flat_query, flat_keys, flat_values, flat(hidden), batch)
    out = out.unflatten(0, (rows, width))
    if index is not None:
        out = torch.empty_like(out).index_put_(index, out)
    return out[:, skipped:].transpose(1, 2)
