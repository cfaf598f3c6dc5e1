"""What a model is, layer by layer. It is worked out from the configuration, and both runtimes go by it."""

from dataclasses import dataclass

from torch import Tensor
from transformers import PretrainedConfig

from kvpop.hf.configs import (
    attending_indices,
    layer_kinds,
    linear_indices,
    rope_limit,
    rope_period,
    shape_of,
    trained_length,
)
from kvpop.hf.miniature import observe
from kvpop.policy import ModelShape


@dataclass(frozen=True)
class LayerSpec:
    """One layer that keeps keys and values."""

    index: int
    """Among all of the decoder's layers. Everywhere else in kvpop, a layer's number counts only those that attend."""
    kind: str
    """transformers' name for the way it attends."""
    sliding_window: int | None
    uses_rope: bool
    interleaved_dims: int
    """In so many leading dimensions RoPE pairs each with its neighbour, and not as `Rope` does."""
    softcap: float | None
    learned_sinks: str | None
    """The name of that parameter of its attention."""


@dataclass(frozen=True)
class Borrower:
    """A layer that attends to the keys and values of an earlier one, and in the same way."""

    index: int
    """Among all of the decoder's layers."""
    lender: int
    """Its number in `ModelSpec.layers`."""


@dataclass(frozen=True)
class ModelSpec:
    shape: ModelShape
    """Its heads, their size, and the state of its linear layers."""
    layers: tuple[LayerSpec, ...]
    borrowers: tuple[Borrower, ...]
    linear_layers: tuple[int, ...]
    """The indices of a hybrid's layers that keep a state of fixed size. One may also be among the `layers`."""
    trained_length: int
    rope_period: int | None
    rope_limit: int | None
    logit_scale: float
    logit_softcap: float | None


def model_spec(config: PretrainedConfig) -> ModelSpec:
    """Describe a model without its weights, or refuse one that kvpop could not reproduce."""
    shape = shape_of(config)
    observed = observe(config)
    kinds = layer_kinds(config)
    attending = attending_indices(config)
    layers = (
        LayerSpec(
            index=index,
            kind=kinds[index],
            sliding_window=sliding_window,
            uses_rope=seen.uses_rope,
            interleaved_dims=seen.interleaved_dims,
            softcap=seen.softcap,
            learned_sinks=seen.learned_sinks,
        )
        for index, sliding_window, seen in zip(attending, shape.sliding_windows, observed.layers, strict=True)
    )
    return ModelSpec(
        shape=shape,
        layers=tuple(layers),
        borrowers=tuple(Borrower(index, lender) for index, lender in enumerate(shape.lenders, len(kinds))),
        linear_layers=tuple(linear_indices(config)),
        trained_length=trained_length(config),
        rope_period=rope_period(config),
        rope_limit=rope_limit(config),
        logit_scale=observed.logit_scale,
        logit_softcap=observed.logit_softcap,
    )


def rope_frequencies(config: PretrainedConfig) -> list[Tensor]:
    """Return `Rope.frequencies` for each of `ModelSpec.layers`, fp32 `[pairs]` on the CPU. All 0 without RoPE."""
    observed = observe(config)
    layers = zip(observed.layers, observed.frequencies, strict=True)
    return [frequencies.float() * layer.uses_rope for layer, frequencies in layers]
