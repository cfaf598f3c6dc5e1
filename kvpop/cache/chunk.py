"""A call of any length: a prompt, a piece of one, or a whole text."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.cache.call import Call
from kvpop.cache.slots import Slots
from kvpop.cache.state import CacheState
from kvpop.kernels import sparse_attention
from kvpop.policy import LayerRule, Tokens


class Run(NamedTuple):
    """The held tokens of some `rows`, oldest first, followed by the `new` ones that `query` belongs to."""

    rule: LayerRule
    rows: slice
    slots: Slots
    new: Tokens
    query: Tensor
    scale: float
    protected: int


class Chunk(Call):
    """Any number of tokens: held and new ones are ranked as one run, and evicted inside sparse attention."""

    def __init__(self, state: CacheState, width: int, real: Tensor | None, input_ids: Tensor | None) -> None:
        super().__init__(state, width, real, input_ids)
        self.starts, self.protected = state.rows.lengths.tolist(), state.rows.protected.tolist()
        self.groups: list[tuple[slice, Tensor | slice]]
        if real is None or bool(real.all()):
            alike = len(set(zip(self.starts, self.protected, strict=True))) == 1
            size = state.batch if alike else 1
            self.groups = [(slice(row, row + size), slice(None)) for row in range(0, state.batch, size)]
        else:
            # A padded row runs alone and without its padding, so it cannot differ from its solo run.
            self.groups = [
                (slice(row, row + 1), mask.nonzero()[:, 0])
                for row, mask in enumerate(real.cpu())
                if mask.any()
            ]

    def _attend(
        self, layer: int, query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scale: float
    ) -> Tensor:
        self.state.allocate(layer, keys)
        output = torch.zeros_like(query)
        for rows, columns in self.groups:
            row_keys = keys[rows][:, :, columns]
            start = self.starts[rows.start]
            positions = torch.arange(start, start + row_keys.shape[2], dtype=torch.int32, device=keys.device)
            tokens = Tokens(
                layer,
                row_keys,
                values[rows][:, :, columns],
                positions.expand(row_keys.shape[:3]),
                hidden[rows][:, columns],
            )
            output[rows][:, :, columns] = self._advance(rows, query[rows][:, :, columns], tokens, scale)
        return output

    def _advance(self, rows: slice, query: Tensor, tokens: Tokens, scale: float) -> Tensor:
        rule, held = self.state.rules[tokens.layer], self.state.layers[tokens.layer].of(rows)
        unscored = torch.zeros_like(tokens.positions, dtype=torch.float64)
        new = Slots(tokens.keys, tokens.values, unscored, tokens.positions)
        oldest_first = held.take(held.positions[..., : self._held_count(rule, rows)].argsort(-1))
        slots = Slots(*(torch.cat(pair, dim=2) for pair in zip(oldest_first, new, strict=True)))
        run = Run(rule, rows, slots, tokens, query, scale, self.protected[rows.start])
        if rule.ranks:
            ends, kept = self._lifetimes(run)
        else:
            ends = rule.unevicted(slots.positions)
            kept = ends == ends.shape[-1]
        if self.state.observer is not None:
            self.state.observer(rule.layer, ends)
        output, _ = sparse_attention(query, slots.keys, slots.values, ends, scale)
        self._keep(run, kept)
        return output

    def _held_count(self, rule: LayerRule, rows: slice) -> int:
        return min(self.starts[rows.start], rule.capacity)

    def _lifetimes(self, run: Run) -> tuple[Tensor, Tensor]:
        """Each token's lifetime, and whether it keeps its slot after the call: `[b, H, N]` both."""
        self._score(run.slots, run.rows, run.new)
        ends = self.state.policy.lifetimes(run.rule, run.slots.priorities, run.slots.positions, run.protected)
        return ends, ends == ends.shape[-1]

    def _keep(self, run: Run, kept: Tensor) -> None:
        held = self.state.layers[run.rule.layer].of(run.rows)
        order = (~kept).argsort(dim=-1, stable=True)[..., : held.positions.shape[-1]]
        survivors = run.slots._replace(positions=run.slots.positions.masked_fill(~kept, -1)).take(order)
        held.positions.fill_(-1)
        for storage, tensor in zip(held, survivors, strict=True):
            storage[:, :, : tensor.shape[2]] = tensor

    def _score(self, run: Slots, rows: slice, tokens: Tokens) -> None:
        """Fill in `run.priorities` for the tokens that the arrival of `tokens` lets the policy judge."""
        policy, total = self.state.policy, run.keys.shape[2]
        judged = torch.arange(total - tokens.keys.shape[2], total, device=run.keys.device) - policy.delay
        if policy.delay:
            tokens.lagged = run.keys[:, :, judged.clamp(min=0)], run.values[:, :, judged.clamp(min=0)]
        stored = {
            name: whole[tokens.layer : tokens.layer + 1, rows] for name, whole in self.state.memory.items()
        }
        memory = dict(stored)
        (priorities,) = policy.prioritize([tokens], memory)
        for name, view in stored.items():
            view.copy_(memory[name])
        stop = max(total - policy.delay, 0)
        known = min(stop, len(judged))
        run.priorities[..., stop - known : stop] = priorities[..., len(judged) - known :]

    def _finish(self) -> None:
        super()._finish()
        self.state.pin()
