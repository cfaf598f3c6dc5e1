"""Where everything lies in a page."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.kernels import Attention, Field
from kvpop.policy import LayerRule, PolicyState

SLOT_FIELDS = ("keys", "values", "priorities", "positions")
_CACHE_LINE = 64


class Store(NamedTuple):
    """How a key or a value becomes a slot's bytes: as it is, in `dtype`."""

    dtype: torch.dtype
    head_dim: int

    def encode(self, vectors: Tensor) -> Tensor:
        """Autocast may have been switched since the pages were made."""
        return vectors.to(self.dtype)


class Layout:
    """A page for consecutive layers: the `SLOT_FIELDS` of every slot, head after head, then the policy's state.

    `state` is the policy's for one sequence. Lists here count from the first of the layers.
    """

    def __init__(
        self,
        rules: list[LayerRule],
        attention: list[Attention],
        kv_heads: int,
        store: Store,
        state: PolicyState,
    ) -> None:
        self.rules, self.attention, self.kv_heads, self.store = rules, attention, kv_heads, store
        self.sizes = [rule.sizes(kv_heads) for rule in rules]
        self.ranks = [rule.ranks for rule in rules]
        self.windows = [min(rule.window, rule.capacity) for rule in rules]
        slots = sum(map(sum, self.sizes))
        vectors = [slots, store.head_dim], store.dtype
        kinds = [vectors, vectors, ([slots], torch.float64), ([slots], torch.int32)]
        kinds += [([len(rules), *tensor.shape[2:]], tensor.dtype) for tensor in state.values()]
        self.state, self.nbytes = state, 0
        self.fields: dict[str, Field] = {}
        for name, (shape, dtype) in zip((*SLOT_FIELDS, *state), kinds, strict=True):
            self.fields[name] = Field(self.nbytes, shape, dtype)
            self.nbytes += -(-math.prod(shape) * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE

    def bounds(self) -> Tensor:
        """int32 `[layers, H + 1]`: each head's first slot, and the end of its layer's last head."""
        ends = torch.tensor([0, *(size for layer in self.sizes for size in layer)]).cumsum(0).int()
        return ends.unfold(0, self.kv_heads + 1, self.kv_heads).contiguous()
