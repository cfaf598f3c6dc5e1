"""Feeds an attached model through one batch of sequences: masks and padding stop here."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvpop.cache import Batch
from kvpop.cache.history import Rows
from kvpop.cache.sequences import BoundPlan, Sequences
from kvpop.errors import KvpopError
from kvpop.hf import conversation
from kvpop.hf.attachment import Attachment
from kvpop.hf.linear import continuing
from kvpop.hf.routing import real_tokens, routing_arguments


class State(Enum):
    READY = auto()
    """It holds whole calls, or nothing."""
    CANCELLED = auto()
    """The last call stopped between two tokens. What it holds is sound, and that call may be made again."""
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
        self._generating = False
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
        with self.alone():
            spare = self.sequences or self._spare
            self.replace(None, self.attachment.plan)
            self._spare = spare

    def replace(self, sequences: Sequences | None, plan: BoundPlan) -> None:
        with self.alone():
            self.sequences = sequences
            self.plan = plan
            self.state = State.READY
            self.snapshot = None
            self._spare = None

    def fork(self) -> "Session":
        twin = Session(self.attachment)
        with self.alone():
            self.check_whole()
            twin.replace(self.sequences.select() if self.sequences else None, self.plan)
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
                self.snapshot = None

    def _start(self, plan: BoundPlan, rows: Rows, room: int, dtype: torch.dtype) -> None:
        """Begin blank sequences. They reuse the last ones' pages if they can, whose addresses a CUDA graph holds."""
        spare = self.sequences or self._spare
        self.replace(None, self.plan)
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

    def resume(self, input_ids: Tensor | None, real: Tensor) -> bool:
        """Give each row a state that it continues: the cache's, else the snapshot's, else a blank one.

        Returns whether that meant going back.
        """
        current = self.sequences
        if current is None:
            return False
        if self.state is State.READY:
            conversation.check_something_is_new(current, input_ids, real)
        point = (
            None if self.state is State.WRITING else conversation.continuation_of(current, input_ids, real)
        )
        if point is None and self.snapshot and input_ids is not None:
            point = conversation.continuation_of(self.snapshot, input_ids, real)
        point = point or conversation.restart_of(current, input_ids, real)

        if point.reads_again:
            assert point.rows is not None
            rows = current.rows.select(point.rows, real.device)
            zeros = torch.zeros_like(rows.lengths)
            blank = rows._replace(lengths=zeros, columns=zeros, checksums=zeros)
            self._start(current.plan, blank, current.room, current.dtype)
        elif point.source is not current or point.rows is not None:
            self.sequences = point.source.select(point.rows)
            self.state = State.READY
        return point.reads_again or point.source is not current

    def hand_over(self, columns: int, take_snapshot: bool) -> None:
        """Let transformers feed a prompt from this column on."""
        assert self.sequences is not None
        self.sequences.rows.columns.fill_(columns)
        self.snapshot = self.sequences.select() if take_snapshot else None

    # Feeding tokens.

    @contextmanager
    def one_call(self, input_ids: Tensor | None, real: Tensor) -> Iterator[None]:
        """However these tokens `[b, T]` are chunked, they are the prompt if they are the first."""
        is_first = self.sequences is None
        if is_first:
            self._start_with_prompt(input_ids, real)
        columns_before = self.columns
        if self.state is State.CANCELLED:
            self.state = State.READY
        try:
            yield
        except BaseException:
            self._note_stop(is_first, columns_before, real.shape[1])
            raise

    def _start_with_prompt(self, input_ids: Tensor | None, real: Tensor) -> None:
        plan = self.attachment.with_current_adapter(self.plan)
        protected = [plan.budget.protected(length) for length in real.sum(1).tolist()]
        model = self.attachment.model
        autocasts = torch.is_autocast_enabled(model.device.type)
        dtype = torch.get_autocast_dtype(model.device.type) if autocasts else model.dtype
        self._start(plan, Rows.before(input_ids, real, protected), max(protected), dtype)

    def _note_stop(self, was_first: bool, columns_before: int, width: int) -> None:
        if self.state is State.WRITING:
            return
        has_whole_prompt = self.columns >= width
        if was_first and not has_whole_prompt:
            # Half a prompt is forgotten, so that the same call can be made again.
            self.replace(None, self.plan)
        elif self.columns == columns_before or (self._generating and has_whole_prompt):
            # A reply may be cancelled between any two of its tokens.
            self.state = State.CANCELLED
        else:
            self.state = State.WRITING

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
                self.state = State.READY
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
    hidden: Tensor,
    _: object,
) -> Tensor:
    """Be a `routing.Attend`. `order` `[b, T]` lists each row's columns, the real ones first."""
    tokens = [query.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), hidden]
    if order is not None:
        index = torch.arange(len(order), device=hidden.device)[:, None], order.to(hidden.device)
        tokens = [each[index] for each in tokens]
    flat_query, flat_keys, flat_values, flat_hidden = (each.flatten(0, 1) for each in tokens)
    out = sequences.engine(layer).attend(layer, flat_query, flat_keys, flat_values, flat_hidden, batch)
    out = out.unflatten(0, hidden.shape[:2])
    if order is not None:
        out = torch.empty_like(out).index_put_(index, out)
    return out.transpose(1, 2)
