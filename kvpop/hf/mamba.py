"""What sets Mamba layers apart from a hybrid's other linear layers. They too run on the model's own code."""

import copy
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from kvpop.hf.linear import cache_argument_in
from kvpop.policy import LinearState

# Families name Mamba-2's sizes in two ways: heads, their width, state size, groups, and the convolution's length.
_MAMBA2_SIZES = (
    ("mamba_n_heads", "mamba_d_head", "mamba_d_state", "mamba_n_groups", "mamba_d_conv"),
    ("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel"),
)
_MAMBA1_SIZES = ("mamba_expand", "mamba_d_state", "mamba_d_conv", "mamba_dt_rank")


def mamba_state(text: PretrainedConfig, layers: int = 1) -> LinearState | None:
    """Return what so many of a family's Mamba layers keep, or None if it has no settings for any."""
    known = {field.name for field in fields(text)}
    for names in _MAMBA2_SIZES:
        if known.issuperset(names):
            heads, width, size, groups, length = (getattr(text, name) for name in names)
            return LinearState(layers, (heads * width + 2 * groups * size, length), (heads, width, size))
    if known.issuperset(_MAMBA1_SIZES):
        channels = text.mamba_expand * text.hidden_size
        return LinearState(layers, (channels, text.mamba_d_conv), (channels, text.mamba_d_state))
    return None


def mixer_of(layer: nn.Module) -> Any:
    """Return the Mamba block of a decoder's layer, or None."""
    return next(
        (child for child in layer.children() if hasattr(child, "A_log") and hasattr(child, "D")), None
    )


def bypassed_modules(layer: nn.Module) -> list[nn.Module]:
    """Return those whose weights Mamba's code may read without calling them, so that an adapter would be skipped."""
    mixer = mixer_of(layer)
    return [] if mixer is None else [child for child in mixer.children() if child is not mixer.in_proj]


def scans_from_zero(mixer: nn.Module | None) -> bool:
    """Say whether it is Mamba-1, for which transformers continues from a state only with a single token."""
    return mixer is not None and mixer.get_parameter("A_log").ndim == 2


def stepwise_forward(mixer: Any) -> Callable[..., Tensor]:
    """In place of the `forward` of a mixer that `scans_from_zero`: `[b, T, C]` to the same, from any state."""
    forward = mixer.forward
    is_wrapped = "forward" in vars(mixer)

    def stepwise(hidden_states: Tensor, **kwargs: Any) -> Tensor:
        cache = kwargs[cache_argument_in(kwargs)]
        is_step = hidden_states.shape[1] == 1
        if cache is None or is_step or not cache.layers[mixer.layer_idx].recurrent_states[0].any():
            return forward(hidden_states, **kwargs)
        if is_wrapped:
            # As by `device_map`, whose wrapper fetches the weights.
            return _token_by_token(forward, hidden_states, kwargs)
        # The two projections hold most of the weights, so they still take all tokens at once.
        core = _without_projections(mixer)
        return mixer.out_proj(_token_by_token(core.forward, mixer.in_proj(hidden_states), kwargs))

    return stepwise


def _token_by_token(forward: Callable[..., Tensor], inputs: Tensor, kwargs: dict[str, Any]) -> Tensor:
    return torch.cat([forward(token, **kwargs) for token in inputs.split(1, 1)], 1)


def _without_projections(mixer: nn.Module) -> nn.Module:
    """Return a twin that shares its weights. The mixer itself may be running in another thread."""
    core = copy.copy(mixer)
    del core.forward
    core._modules = {**mixer._modules, "in_proj": nn.Identity(), "out_proj": nn.Identity()}
    return core
