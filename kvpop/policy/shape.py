"""The sizes of a model that matter to a cache."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ModelShape:
    """`horizons` has one entry a layer: its sliding window, or None for full attention."""

    query_heads: int = field(repr=False)
    kv_heads: int
    head_dim: int
    hidden_size: int
    horizons: tuple[int | None, ...]

    @property
    def layers(self) -> int:
        return len(self.horizons)

    def dense_bytes(self, tokens: int, itemsize: int) -> int:
        """What the keys and values of one sequence take without eviction."""
        held = sum(min(tokens, horizon or tokens) for horizon in self.horizons)
        return held * self.kv_heads * self.head_dim * 2 * itemsize

    def __str__(self) -> str:
        return (
            f"{self.layers} layers of width {self.hidden_size}, {self.kv_heads} KV heads of {self.head_dim}"
        )
