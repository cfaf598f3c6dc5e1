"""A decoding step."""

import torch
from torch import Tensor

from kvpop.cache.call import Call
from kvpop.cache.state import CacheState
from kvpop.kernels import decode_attention, victim_slot
from kvpop.policy import LayerRule, Tokens


class Step(Call):
    """One token a row, written over a dead slot. Shapes are static and the host reads nothing back."""

    def __init__(self, state: CacheState, real: Tensor | None, input_ids: Tensor | None) -> None:
        super().__init__(state, 1, real, input_ids)
        self.now = state.rows.lengths.int()[:, None, None]
        self.protected = state.rows.protected.int()[:, None, None]
        self.lengths = (state.rows.lengths + (1 if real is None else real[:, 0])).clamp(min=1).int()
        self.unscored: list[Tokens] = []
        self.judged: list[Tensor] = []
        # They need nothing from this step. Between two layers, whose weights flush the caches, each would cost more.
        self.victims = [self._victim(rule) for rule in state.rules]

    def _victim(self, rule: LayerRule) -> Tensor:
        _, _, priorities, positions = self.state.layers[rule.layer]
        now, protected = self.now.to(positions.device), self.protected.to(positions.device)
        standing = self.state.policy.standing(rule.layer, priorities, positions, now)
        return victim_slot(standing, positions, now, protected, rule.window, rule.horizon)

    def _attend(
        self, layer: int, query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scale: float
    ) -> Tensor:
        slots, slot, policy = self.state.layers[layer], self.victims[layer], self.state.policy
        now, bounds = self.now.to(keys.device), self.state.bounds[layer]
        tokens = Tokens(layer, keys, values, now.expand_as(slot), hidden)
        if self.real is None:
            slots.put(slot, bounds, keys, values, tokens.positions)
        else:
            old = *slots.vectors_at(slot, bounds), slots.positions.gather(2, slot)
            slots.put(slot, bounds, *map(self._where_real, (keys, values, tokens.positions), old))
        if policy.delay:
            # Until a token is that old this finds the first one, whose true score comes later.
            slot = (slots.positions == (now - policy.delay).clamp(min=0)).byte().argmax(-1, keepdim=True)
            tokens.lagged = slots.vectors_at(slot, bounds)
        self.unscored.append(tokens)
        self.judged.append(slot)
        return decode_attention(query, slots.keys, slots.values, self.lengths.to(keys.device), scale, bounds)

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
