"""A call of any length: a prompt, a piece of one, or a whole text."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.cache.call import Call
from kvpop.cache.slots import Slots
from kvpop.cache.state import CacheState
from kvpop.kernels import sparse_attention
from kvpop.policy import LayerRule, Part, Tokens


class Run(NamedTuple):
    """The held tokens of some `rows` and heads, oldest first, followed by the `new` ones that `query` belongs to."""

    part: Part
    rows: slice
    slots: Slots
    new: Tokens
    query: Tensor
    scale: float
    protected: int

    @property
    def rule(self) -> LayerRule:
        return self.part.rule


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
        runs = [self._run(part, rows, query, tokens, scale) for part in self.state.parts[tokens.layer]]
        if any(run.rule.ranks for run in runs):
            self._score(runs)
        outputs = []
        for run in runs:
            if run.rule.ranks:
                ends, kept = self._lifetimes(run)
            else:
                ends = run.rule.unevicted(run.slots.positions)
                kept = ends == ends.shape[-1]
            if self.state.observer is not None:
                self.state.observer(tokens.layer, ends)
            outputs.append(sparse_attention(run.query, run.slots.keys, run.slots.values, ends, scale)[0])
            self._keep(run, kept)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    def _run(self, part: Part, rows: slice, query: Tensor, tokens: Tokens, scale: float) -> Run:
        held = self._held(part, rows)
        unscored = torch.zeros_like(tokens.positions, dtype=torch.float64)
        new = (x[:, part.heads] for x in (tokens.keys, tokens.values, unscored, tokens.positions))
        # Only ranked eviction leaves no slot empty once the cache has filled.
        ranked = self.state.policy.eviction == "ranked"
        count = min(self.starts[rows.start], part.rule.capacity) if ranked else held.fullest()
        oldest_first = held.take(held.positions[..., :count].argsort(-1))
        slots = Slots(*(torch.cat(pair, dim=2) for pair in zip(oldest_first, new, strict=True)))
        query = query[:, part.queries(query.shape[1] // tokens.keys.shape[1])]
        return Run(part, rows, slots, tokens, query, scale, self.protected[rows.start])

    def _held(self, part: Part, rows: slice) -> Slots:
        return self.state.layers[part.rule.layer].of(rows).part(part)

    def _lifetimes(self, run: Run) -> tuple[Tensor, Tensor]:
        """Each token's lifetime, and whether it keeps its slot after the call: `[b, H, N]` both."""
        ends = self.state.policy.lifetimes(run.rule, run.slots.priorities, run.slots.positions, run.protected)
        return ends, ends == ends.shape[-1]

    def _keep(self, run: Run, kept: Tensor) -> None:
        held = self._held(run.part, run.rows)
        order = (~kept).argsort(dim=-1, stable=True)[..., : held.positions.shape[-1]]
        survivors = run.slots._replace(positions=run.slots.positions.masked_fill(~kept, -1)).take(order)
        held.positions.fill_(-1)
        for storage, tensor in zip(held, survivors, strict=True):
            storage[:, :, : tensor.shape[2]] = tensor

    def _score(self, runs: list[Run]) -> None:
        """Fill in the priorities of the tokens that the arrival of the new ones lets the policy judge."""
        policy, tokens, rows = self.state.policy, runs[0].new, runs[0].rows
        count = tokens.keys.shape[2]
        if policy.delay:
            from_end = torch.arange(-count, 0, device=tokens.keys.device) - policy.delay
            judged = [(run.slots, (from_end + run.slots.keys.shape[2]).clamp(min=0)) for run in runs]
            tokens.lagged = (
                torch.cat([slots.keys[:, :, index] for slots, index in judged], dim=1),
                torch.cat([slots.values[:, :, index] for slots, index in judged], dim=1),
            )
        stored = {
            name: whole[tokens.layer : tokens.layer + 1, rows] for name, whole in self.state.memory.items()
        }
        memory = dict(stored)
        (priorities,) = policy.prioritize([tokens], memory)
        for name, view in stored.items():
            view.copy_(memory[name])
        for run in runs:
            stop = max(run.slots.keys.shape[2] - policy.delay, 0)
            known = min(stop, count)
            run.slots.priorities[..., stop - known : stop] = priorities[:, run.part.heads, count - known :]

    def _finish(self) -> None:
        super()._finish()
        self.state.pin()
