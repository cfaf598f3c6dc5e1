"""How the attention kernels compute: in which dtype and base."""

import math

import numpy as np
import torch
from torch import Tensor

# The kernels work in base 2, where a whole power is only a float's exponent field.
LN_2 = math.log(2)


def attention_dtype(query: Tensor) -> torch.dtype:
    """Autocast's dtype where it is on, as for SDPA; else the query's."""
    device = query.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype


def as_fp32_array(tensor: Tensor) -> np.ndarray:
    """For compiled code. It shares the memory of a tensor that is fp32 and contiguous already."""
    return tensor.detach().to(torch.float32, memory_format=torch.contiguous_format).contiguous().numpy()


def soft_capped(logits: Tensor, softcap: float | None) -> Tensor:
    return (logits / softcap).tanh() * softcap if softcap else logits
