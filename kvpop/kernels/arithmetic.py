"""How the attention kernels compute: in which dtype and base, and with whose matmul."""

import functools
import math

import torch
from torch import Tensor

# The CPU paths work in base 2: on AMD processors, torch's exp() is many times slower than its exp2().
LN_2 = math.log(2)


def attention_dtype(query: Tensor) -> torch.dtype:
    """Autocast's dtype where it is on, as for SDPA; else the query's."""
    device = query.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype


def cpu_matmul_dtype(dtype: torch.dtype) -> torch.dtype:
    """bf16 for bf16 inputs on a CPU with bf16 instructions; emulated half precision is slower than fp32."""
    return torch.bfloat16 if dtype == torch.bfloat16 and _cpu_has_bf16() else torch.float32


def cpu_products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` for large matrices, without gradient.

    torch gives fp32 matmuls to MKL, which on AMD processors has less than half of oneDNN's speed.
    """
    if left.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return left @ right.T


@functools.cache
def _cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()
