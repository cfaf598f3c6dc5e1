"""What a user writes to decide which tokens stay."""

from dataclasses import dataclass, field

from torch import Tensor

from kvpop.policy.shape import ModelShape


@dataclass
class Tokens:
    """Tokens of one layer, for a policy to score.

    Where layers differ in `kv_heads` or `head_dim`, a `Policy` gets the largest of each, filled up with zeros.
    """

    layer: int
    """Its number, from 0."""
    keys: Tensor
    """`[batch, kv_heads, tokens, head_dim]`, after RoPE, whose positions start again at the trained length."""
    values: Tensor
    """`[batch, kv_heads, tokens, head_dim]`."""
    positions: Tensor
    """`[batch, kv_heads, tokens]`, counted from each row's first real token."""
    hidden: Tensor | None = None
    """`[batch, tokens, hidden_size]`: the normed input of the layer's attention."""
    lagged: tuple[Tensor, Tensor] | None = None
    """Keys and values from `Evictor.delay` tokens earlier, for scorers that have a delay."""
    counts: Tensor | None = None
    """`[batch]`, or None if all rows are full: after so many tokens a row is filler, whose scores are not used."""
    state: dict[str, Tensor] = field(default_factory=dict)
    """This layer's part of the policy's state, each `[batch, ...]`. Assign new tensors to it; never write into them."""


class Policy:
    """Decides which tokens stay. Subclass it and write `score`.

    The class attributes `budget`, `sinks`, `window` and `protect_prompt` are its defaults in `kvpop.attach`.
    """

    budget: int | None = None
    sinks: int = 4
    window: int = 32
    protect_prompt: bool | int = False

    def score(self, tokens: Tokens) -> Tensor:
        """Return `[batch, kv_heads, tokens]`, once for each token. The lowest score is evicted first."""
        raise NotImplementedError(f"{type(self).__name__} must define score(self, tokens).")

    def state(self, shape: ModelShape) -> dict[str, Tensor]:
        """Return zeros for what it remembers of one request in one layer. By default it remembers nothing.

        `shape` has `kv_heads`, `head_dim` and `hidden_size`. The state is part of the cache: it counts in its bytes,
        and is forked and saved with it.
        """
        return {}
