"""The sizes of a model that matter to a cache."""

from dataclasses import dataclass
from math import prod
from typing import Annotated

from pydantic import ConfigDict, Field, with_config


@dataclass(frozen=True)
class LinearState:
    """What each of a hybrid's linear `layers` keeps: its `recent` inputs in the model's dtype, and an fp32 `memory`."""

    layers: int
    recent: tuple[int, ...]
    memory: tuple[int, ...]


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

    @property
    def layers(self) -> int:
        return len(self.sliding_windows)

    def fits_scorers_of(self, other: "ModelShape") -> bool:
        """Say whether scorers for a model of the `other` shape have weights of the sizes that this one needs."""
        sizes = ("layers", "hidden_size", "kv_heads", "head_dim")
        return all(getattr(self, name) == getattr(other, name) for name in sizes)

    def linear_bytes(self, itemsize: int) -> int:
        """Return what one sequence's linear state takes, with or without eviction."""
        state = self.linear
        return state.layers * (prod(state.recent) * itemsize + prod(state.memory) * 4) if state else 0

    def dense_bytes(self, tokens: int, itemsize: int) -> int:
        """What the cache of one sequence takes without eviction."""
        held = sum(min(tokens, sliding_window or tokens) for sliding_window in self.sliding_windows)
        return held * self.kv_heads * self.head_dim * 2 * itemsize + self.linear_bytes(itemsize)

    def __str__(self) -> str:
        return (
            f"{self.layers} layers of width {self.hidden_size}, {self.kv_heads} KV heads of {self.head_dim}"
        )
