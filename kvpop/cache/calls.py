"""One forward pass through the cache: a decoding step, or a chunk of any length."""

import torch
from torch import Tensor

from kvpop.cache.slots import Slots, take_vectors
from kvpop.cache.state import UNKNOWN_HISTORY, CacheState, checksum
from kvpop.kernels import decode_attention, sparse_attention
from kvpop.policy import Tokens


class Call:
    """Attends for each layer in turn, and advances the cache after the last.

    `real` `[b, width]` is False on padding, or None if there is none.
    """

    def __init__(self, state: CacheState, width: int, real: Tensor | None, input_ids: Tensor | None) -> None:
        self.state, self.width, self.real, self.input_ids = state, width, real, input_ids

    def __call__(
        self, layer: int, query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scale: float
    ) -> Tensor:
        """`query` and the result are `[b, Hq, T, D]`, `keys` and `values` `[b, H, T, D]`, `hidden` `[b, T, C]`."""
        with torch.no_grad():
            output = self._attend(layer, query, keys, values, hidden, scale)
            if layer == len(self.state.rules) - 1:
                self._finish()
                self.state.in_call = False
        return output

    def _attend(
        self, layer: int, query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scale: float
    ) -> Tensor:
        raise NotImplementedError

    def _finish(self) -> None:
        rows = self.state.rows
        if self.input_ids is None:
            rows.checksums.fill_(UNKNOWN_HISTORY)
        else:
            added = checksum(self.input_ids.to(rows.columns.device), rows.columns[:, None])
            rows.checksums.add_(added * (rows.checksums != UNKNOWN_HISTORY))
        rows.lengths.add_(self.width if self.real is None else self.real.sum(1))
        rows.columns.add_(self.width)


class Step(Call):
    """One token a row, written over a dead slot. Shapes are static and the host reads nothing back."""

    def __init__(self, state: CacheState, real: Tensor | None, input_ids: Tensor | None) -> None:
        super().__init__(state, 1, real, input_ids)
        self.now = state.rows.lengths.int()[:, None, None]
        self.protected = state.rows.protected.int()[:, None, None]
        self.lengths = (state.rows.lengths + (1 if real is None else real[:, 0])).clamp(min=1).int()
        self.unscored: list[Tokens] = []
        self.judged: list[Tensor] = []

    def _attend(
        self, layer: int, query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scale: float
    ) -> Tensor:
        slots, rule, policy = self.state.layers[layer], self.state.rules[layer], self.state.policy
        now = self.now.to(keys.device)
        standing = policy.standing(layer, slots.priorities, slots.positions, now)
        slot = rule.victim(standing, slots.positions, now, self.protected.to(keys.device))
        tokens = Tokens(layer, keys, values, now.expand_as(slot), hidden)
        if self.real is None:
            slots.put(slot, keys, values, tokens.positions)
        else:
            old = slots.take(slot)
            slots.put(
                slot,
                self._where_real(keys, old.keys),
                self._where_real(values, old.values),
                self._where_real(tokens.positions, old.positions),
            )
        if policy.delay:
            # Until a token is that old this finds the first one, whose true score comes later.
            slot = (slots.positions == (now - policy.delay).clamp(min=0)).byte().argmax(-1, keepdim=True)
            tokens.lagged = take_vectors(slots.keys, slot), take_vectors(slots.values, slot)
        self.unscored.append(tokens)
        self.judged.append(slot)
        filled = self.lengths.to(keys.device).clamp(max=rule.capacity)
        visible = (torch.arange(rule.capacity, device=keys.device) < filled[:, None, None]).expand_as(
            standing
        )
        return decode_attention(query, slots.keys, slots.values, visible, scale, filled)

    def _finish(self) -> None:
        # No token is judged in the step that writes it, so all layers are scored together, afterwards.
        memory = dict(self.state.memory)
        priorities = self.state.policy.prioritize(self.unscored, memory)
        for slots, slot, priority in zip(self.state.layers, self.judged, priorities, strict=True):
            if self.real is not None:
                priority = self._where_real(priority, slots.priorities.gather(2, slot))
            slots.priorities.scatter_(2, slot, priority)
        for name, old in self.state.memory.items():
            old.copy_(self._where_real(memory[name], old, axis=1))
        super()._finish()

    def _where_real(self, new: Tensor, old: Tensor, axis: int = 0) -> Tensor:
        if self.real is None:
            return new
        return torch.where(self.real.to(new.device).view(-1, *[1] * (new.ndim - 1 - axis)), new, old)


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
        slots = self.state.slots(layer, keys)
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
            held = Slots(*(tensor[rows] for tensor in slots))
            output[rows][:, :, columns] = self._advance(held, rows, query[rows][:, :, columns], tokens, scale)
        return output

    def _advance(self, held: Slots, rows: slice, query: Tensor, tokens: Tokens, scale: float) -> Tensor:
        rule, policy = self.state.rules[tokens.layer], self.state.policy
        count = min(self.starts[rows.start], rule.capacity)
        new = Slots(
            tokens.keys,
            tokens.values,
            torch.zeros_like(tokens.positions, dtype=torch.float64),
            tokens.positions,
        )
        oldest_first = held.take(held.positions[..., :count].argsort(-1))
        run = Slots(*(torch.cat(pair, dim=2) for pair in zip(oldest_first, new, strict=True)))
        self._score(run, rows, tokens)
        if rule.ranks:
            ends = policy.lifetimes(rule, run.priorities, run.positions, self.protected[rows.start])
        else:
            ends = rule.unevicted(run.positions)
        output, _ = sparse_attention(query, run.keys, run.values, ends, scale)
        total = ends.shape[-1]
        survivors = run.take((ends < total).argsort(dim=-1, stable=True)[..., : rule.capacity])
        for storage, kept in zip(held, survivors, strict=True):
            storage[:, :, : kept.shape[2]] = kept
        return output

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
