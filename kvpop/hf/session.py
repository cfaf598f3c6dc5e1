"""Feeds an attached model through one batch of sequences: masks and padding stop here."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvpop.cache import Batch
from kvpop.cache.history import Rows
from kvpop.cache.sequences import BoundPlan, Sequences
from kvpop.errors import KvpopError
from kvpop.hf.attachment import Attachment
from kvpop.hf.linear import continuing
from kvpop.hf.routing import real_tokens, routing_arguments


class Session:
    def __init__(self, attachment: Attachment) -> None:
        self.attachment = attachment
        self.generating = False
        self.plan = attachment.plan
        """That of the attach block, or of the file that was loaded last."""
        self._lock = threading.RLock()
        self._spare: Sequences | None = None
        self.replace(None)

    def replace(self, held: Sequences | None) -> None:
        with self.alone():
            self.snapshot: Sequences | None = None
            self.held = held
            self.whole = True
            self.interrupted = False
            self._spare = None

    def reset(self) -> None:
        with self.alone():
            spare = self.held or self._spare
            self.replace(None)
            self.plan = self.attachment.plan
            self._spare = spare

    def start(self, plan: BoundPlan, rows: Rows, room: int, dtype: torch.dtype) -> None:
        """Begin blank sequences. They reuse the last ones' pages if they can, whose addresses a CUDA graph holds."""
        spare = self.held or self._spare
        self.replace(None)
        if spare and spare.can_restart(plan, rows, room, dtype):
            spare.restart(plan, rows, room)
            self.held = spare
        else:
            # The old pages are freed before the new are made.
            del spare
            self.held = Sequences(plan, rows, room, dtype)

    @property
    def columns(self) -> int:
        return int(self.held.rows.columns[0]) if self.held else 0

    @contextmanager
    def alone(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise KvpopError("Another thread is using this cache. Give each its own, from cache.fork().")
        try:
            yield
        finally:
            self._lock.release()

    def check_whole(self) -> None:
        if not self.whole:
            raise KvpopError("An earlier call stopped half-way through its tokens. Call cache.reset().")

    @contextmanager
    def one_call(self, input_ids: Tensor | None, real: Tensor) -> Iterator[None]:
        """However these tokens `[b, T]` are chunked, they are the prompt if they are the first."""
        first = self.held is None
        model = self.attachment.model
        plan = self.plan
        if first:
            plan = self.attachment.now(plan) if plan.model.adapters else plan
            protected = list(map(plan.budget.protected, real.sum(1).tolist()))
            kind = model.device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else model.dtype
            self.start(plan, Rows.before(input_ids, real, protected), max(protected), dtype)
        before = self.columns
        self.interrupted = False
        try:
            yield
        except BaseException:
            if first and self.whole and self.columns < real.shape[1]:
                # Half a prompt is forgotten, so that the same call can be made again.
                self.replace(None)
            # A reply may be cancelled between any two of its tokens.
            self.whole &= self.columns == before or (self.generating and self.columns >= real.shape[1])
            self.interrupted = True
            raise

    def forward(self, decoder: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One call of the model's decoder, with its layers' attention sent through the pages."""
        input_ids = args[0] if args else kwargs.get("input_ids")
        inputs = kwargs["inputs_embeds"] if input_ids is None else input_ids
        input_ids = kwargs.get("kvpop_input_ids", input_ids)
        rows, width = inputs.shape[:2]
        mask = real_tokens(kwargs.get("attention_mask"), rows, width)
        real = torch.ones(rows, width, dtype=torch.bool, device=inputs.device) if mask is None else mask
        with nullcontext() if torch.compiler.is_compiling() else self.alone():
            self._check_rows(rows, width)
            positions = self._positions(kwargs.get("position_ids"), real)
            with nullcontext() if self.held else self.one_call(input_ids, real):
                assert self.held is not None
                padded = mask is not None and (width == 1 or not mask.all())
                # Each row's real tokens move to its front, so that they are one range.
                order = (~real).argsort(dim=1, stable=True) if padded and width > 1 else None
                batch = self.held.batch(width, real.sum(1) if padded else None)
                attend = partial(_attend, self.held, batch, order)
                self.whole = False
                recur = partial(continuing, list(self.held.linear.values()), real)
                output = decoder(*args, **kwargs | routing_arguments(attend, positions, recur))
                self.held.rows.advance(input_ids, real)
                self.whole = True
        return output

    def _check_rows(self, rows: int, width: int) -> None:
        self.check_whole()
        if width == 0:
            raise KvpopError("The model was called with no tokens. Pass at least one.")
        if self.held and len(self.held) != rows:
            if not self.generating or rows % len(self.held):
                raise KvpopError(
                    f"The cache holds {len(self.held)} sequences and this call has {rows}. "
                    "Call cache.reset() before a new batch."
                )
            self.held = self.held.select(torch.arange(rows) // (rows // len(self.held)))

    def _positions(self, given: Tensor | None, real: Tensor) -> Tensor:
        """Positions count each row's real tokens, unless the caller gives its own. They wrap round as in `Rope`."""
        expected = (real.cumsum(1) + (self.held.rows.lengths[:, None] - 1 if self.held else -1)).clamp(min=0)
        may_read = real.shape[1] > 1 or not (self.generating or real.is_cuda or torch.compiler.is_compiling())
        if given is not None and may_read and self.held and ((given < expected) & real).any():
            raise KvpopError(
                f"This call feeds positions that the cache has already seen (it has {self.columns} tokens). "
                "Feed only the new tokens, or call cache.reset() to start again."
            )
        positions = expected if given is None else given
        if self.attachment.rope_limit is not None:
            self.attachment.check_length(int(positions.max()) + 1)
        rope = self.attachment.plan.attention[0].rope
        return positions if rope is None else positions - expected // rope.period * rope.period


def _attend(held: Sequences, batch: Batch, order: Tensor | None, layer: int, *inputs: Any) -> Tensor:
    """A `routing.Attend`. `order` `[b, T]` lists each row's columns, the real ones first."""
    *vectors, hidden, _ = inputs
    shape = inputs[3].shape[:2]
    tokens = [*(each.transpose(1, 2) for each in vectors), hidden]
    if order is not None:
        index = torch.arange(len(order), device=hidden.device)[:, None], order.to(hidden.device)
        tokens = [each[index] for each in tokens]
    query, keys, values, hidden = (each.flatten(0, 1) for each in tokens)
    out = held.engine(layer).attend(layer, query, keys, values, hidden, batch).unflatten(0, shape)
    return (out if order is None else torch.empty_like(out).index_put_(index, out)).transpose(1, 2)
