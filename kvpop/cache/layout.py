"""Where everything lies in a page."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.kernels import FULL_PRECISION, Attention, Field, Quantizer, slot_fields
from kvpop.policy import Budget, LayerRule, ModelShape, PolicyState

CACHE_LINE = 64


class Store(NamedTuple):
    """How a key or a value becomes a slot's bytes: as it is, in `dtype`, or quantized into fewer `bits`."""

    dtype: torch.dtype
    head_dim: int
    bits: int = FULL_PRECISION
    sinks: int = 0

    @classmethod
    def of(cls, budget: Budget, shape: ModelShape, dtype: torch.dtype) -> "Store":
        return cls(dtype, shape.head_dim, budget.bits, budget.sinks)

    @property
    def slot_bytes(self) -> int:
        """What one more slot of a head takes."""
        fields = slot_fields(
            self.head_dim, self.dtype, None if self.bits == FULL_PRECISION else Quantizer(self.bits, 0)
        )
        return sum(field.entries(1, self.bits == FULL_PRECISION) * field.nbytes for field in fields.values())

    def encode(self, vectors: Tensor) -> Tensor:
        """Autocast may have been switched since the pages were made."""
        return vectors.to(self.dtype)

    def quantizer(self, rule: LayerRule) -> Quantizer | None:
        """A sliding layer loses sight of its sinks, so it keeps no plain slots for them."""
        return (
            None
            if self.bits == FULL_PRECISION
            else Quantizer(self.bits, 0 if rule.sliding_window else self.sinks)
        )


class Layout:
    """A page for consecutive layers: the `slot_fields`, each head after head, then the policy's state.

    `state` is the policy's for one sequence. Lists here count from the first of the layers. `is_scored` says which
    layers score their tokens, if that is not for their `rules` to say.
    """

    def __init__(
        self,
        rules: list[LayerRule],
        attention: list[Attention],
        kv_heads: int,
        store: Store,
        state: PolicyState,
        is_scored: list[bool] | None = None,
    ) -> None:
        self.rules = rules
        self.attention = attention
        self.kv_heads = kv_heads
        self.store = store
        self.sizes = [rule.sizes(kv_heads) for rule in rules]
        self.is_scored = is_scored or [rule.is_scored for rule in rules]
        self.windows = [min(rule.window, rule.capacity) for rule in rules]
        self.quantizers = list(map(store.quantizer, rules))
        self.slot_fields = slot_fields(store.head_dim, store.dtype, self.quantizers[0])
        plain = [
            [window + quantizer.sinks] * kv_heads if quantizer else sizes
            for sizes, window, quantizer in zip(self.sizes, self.windows, self.quantizers, strict=True)
        ]
        self.counts = {
            name: [list(map(field.entries, *layer)) for layer in zip(self.sizes, plain, strict=True)]
            for name, field in self.slot_fields.items()
        }
        """For each of the `slot_fields`, its entries in each head of each layer."""
        kinds = {
            name: ([sum(map(sum, self.counts[name])), *field.shape], field.dtype)
            for name, field in self.slot_fields.items()
        }
        kinds |= {name: ([len(rules), *tensor.shape[2:]], tensor.dtype) for name, tensor in state.items()}
        self.state = state
        self.nbytes = 0
        self.fields: dict[str, Field] = {}
        for name, (shape, dtype) in kinds.items():
            self.fields[name] = Field(self.nbytes, shape, dtype)
            self.nbytes += -(-math.prod(shape) * dtype.itemsize // CACHE_LINE) * CACHE_LINE

    def first(self, name: str, index: int) -> int:
        """The entry of a slot field at which the layer `index` begins."""
        return sum(map(sum, self.counts[name][:index]))

    def offsets(self, index: int) -> list[int]:
        """As `PagedLayer.offsets`."""
        return [
            self.fields[name].offset + self.first(name, index) * field.nbytes
            for name, field in self.slot_fields.items()
        ]

    def bounds(self, name: str) -> Tensor:
        """int32 `[layers, H + 1]`: each head's first entry in a slot field, and the end of its layer's last head."""
        ends = torch.tensor([0, *(count for layer in self.counts[name] for count in layer)]).cumsum(0).int()
        return ends.unfold(0, self.kv_heads + 1, self.kv_heads).contiguous()
