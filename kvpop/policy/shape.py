"""The sizes of a model that matter to a cache."""

from dataclasses import dataclass
from math import prod
from typing import Annotated, Any, NamedTuple

from pydantic import ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer, with_config


@dataclass(frozen=True)
class LinearState:
    """What each of a hybrid's linear `layers` keeps: its `recent` inputs in the model's dtype, and an fp32 `memory`."""

    layers: int
    recent: tuple[int, ...]
    memory: tuple[int, ...]


class Heads(NamedTuple):
    """One layer's KV heads."""

    kv_heads: int
    head_dim: int


@with_config(ConfigDict(serialize_by_alias=True))
@dataclass(frozen=True)
class ModelShape:
    """`sliding_windows` has one entry for each layer that attends: its sliding window, or None for full attention."""

    query_heads: int
    kv_heads: int
    head_dim: int
    hidden_size: int
    # Stored files call it by this alias.
    sliding_windows: Annotated[tuple[int | None, ...], Field(alias="horizons")]
    linear: LinearState | None = None
    uneven_heads: tuple[Heads, ...] = ()
    """Each layer's, if they differ. `kv_heads` and `head_dim` are then the largest."""
    lenders: tuple[int, ...] = ()
    """For each further layer, which has no keys and values of its own, the number of the one whose it borrows."""

    @model_serializer(mode="wrap")
    def _stored(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out what most models lack, so that their files stay as they were."""
        return {name: value for name, value in serialize(self).items() if value not in ((), [])}

    @property
    def layers(self) -> int:
        return len(self.sliding_windows)

    @property
    def heads(self) -> tuple[Heads, ...]:
        """Each layer's."""
        return self.uneven_heads or (Heads(self.kv_heads, self.head_dim),) * self.layers

    def fits_scorers_of(self, other: "ModelShape") -> bool:
        """Say whether scorers for a model of the `other` shape have weights of the sizes that this one needs."""
        sizes = ("layers", "hidden_size", "heads")
        return all(getattr(self, name) == getattr(other, name) for name in sizes)

    def linear_bytes(self, itemsize: int) -> int:
        """Return what one sequence's linear state takes, with or without eviction."""
        state = self.linear
        return state.layers * (prod(state.recent) * itemsize + prod(state.memory) * 4) if state else 0

    def dense_bytes(self, tokens: int, itemsize: int) -> int:
        """What the cache of one sequence takes without eviction."""
        layers = zip(self.sliding_windows, self.heads, strict=True)
        held = sum(min(tokens, sliding_window or tokens) * prod(heads) for sliding_window, heads in layers)
        return held * 2 * itemsize + self.linear_bytes(itemsize)

    def __str__(self) -> str:
        heads = " or ".join(f"{count} KV heads of {size}" for count, size in dict.fromkeys(self.heads))
        return f"{self.layers} layers of width {self.hidden_size}, {heads}"
