"""Decode attention on CUDA, with no host sync: flash-attn's cache kernel where it applies, else SDPA."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from kvpop.kernels.decode.sdpa import folded_sdpa


def decode_attention(
    query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float, filled: Tensor | None = None
) -> Tensor:
    """The CUDA path of `kvpop.kernels.decode_attention`."""
    half = query.dtype in (torch.float16, torch.bfloat16) and query.dtype == keys.dtype == values.dtype
    if filled is None or not half:
        return folded_sdpa(query, keys, values, visible, scale)
    attend = _attend_filled_op if torch.compiler.is_compiling() else _attend_filled
    return attend(query, keys, values, visible, scale, filled)


def _attend_filled(
    query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float, filled: Tensor
) -> Tensor:
    flash = _flash_kernel(query.device)
    if flash is None or query.shape[-1] % 8:
        return folded_sdpa(query, keys, values, visible, scale).contiguous()
    # Slots are in no order, so flash-attn's causal mask, which goes by slot, must stay off.
    out = flash(
        query.transpose(1, 2),
        keys.transpose(1, 2),
        values.transpose(1, 2),
        cache_seqlens=filled,
        softmax_scale=scale,
        causal=False,
    )
    return out.transpose(1, 2).contiguous()


# torch.compile can trace neither flash-attn's extension nor the search for it, but it can call an operator.
_attend_filled_op = torch.library.custom_op("kvpop::attend_filled", _attend_filled, mutates_args=())
_attend_filled_op.register_fake(lambda query, *_: query.new_empty(query.shape))


@functools.cache
def _flash_kernel(device: torch.device) -> Callable[..., Tensor] | None:
    if torch.cuda.get_device_capability(device) < (8, 0):
        return None
    try:
        from flash_attn import flash_attn_with_kvcache
    except ImportError:
        return None
    return flash_attn_with_kvcache
