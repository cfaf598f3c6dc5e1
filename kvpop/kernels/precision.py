"""Which dtype the attention kernels compute in."""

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


@functools.cache
def _cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()
