"""The forward pass of dense attention through flash-attn, where that extra is installed.

It reads the model's vectors where they lie, which saves the copies that our own kernel needs.
"""

import functools
from importlib.util import find_spec

import torch
from torch import Tensor

from kvpop.kernels.sparse.autograd import Inputs

# Ampere, Ada and Hopper. On another card flash-attn's usual build fails at its first launch.
_BUILT_FOR = (8, 9)
_LARGEST_HEAD = 256


def serves(inputs: Inputs) -> bool:
    """Say whether flash-attn can take these inputs, given that no token in them is evicted."""
    query = inputs.query
    head_dim = query.shape[-1]
    suits = query.element_size() == 2 and head_dim % 8 == 0 and head_dim <= _LARGEST_HEAD
    return suits and inputs.gates is None and _runs_on(query.device)


def forward(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Return the output `[b, Hq, T, D]` and the LSE `[b, Hq, T]`."""
    from flash_attn import flash_attn_func

    out, lse, _ = flash_attn_func(
        inputs.query.transpose(1, 2),
        inputs.keys.transpose(1, 2),
        inputs.values.transpose(1, 2),
        softmax_scale=inputs.scale,
        causal=True,
        softcap=inputs.softcap or 0.0,
        # For the LSE. Without dropout it stores no probabilities.
        return_attn_probs=True,
    )
    return out.transpose(1, 2), lse


@functools.cache
def _runs_on(device: torch.device) -> bool:
    return find_spec("flash_attn") is not None and torch.cuda.get_device_capability(device)[0] in _BUILT_FOR
