"""A token's key and value in 8 or 4 bits a number, in plain PyTorch.

Both vectors are first multiplied by a Hadamard matrix, which spreads their few large numbers over all dimensions, and
then rounded to evenly spaced levels. One integer holds a dimension of both. An error in a key does far more harm than
one in a value, so the key takes one of the value's bits: 5 and 3, or 9 and 7.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

FULL_PRECISION = 16
"""The `bits` of slots that hold vectors as the model computes them, in any dtype."""
SCALE_DTYPE = torch.bfloat16
LARGEST_ORDER = 64
"""The most rows of a Hadamard matrix's blocks. More would not fit a GPU's shared memory beside the vectors."""
TINY = 1e-30
"""Stands for 0 in a divisor."""


class Quantizer(NamedTuple):
    """How a layer rounds the tokens that leave its ring."""

    bits: int
    sinks: int
    """So many leading tokens stay in full precision, after the ring. They must be protected, and never expire."""

    @property
    def key_bits(self) -> int:
        return self.bits + 1

    @property
    def value_bits(self) -> int:
        return self.bits - 1

    @property
    def code_dtype(self) -> torch.dtype:
        return torch.uint8 if self.bits == 4 else torch.int16

    def quantize(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Round vectors `[..., D]`. Return the codes `[..., D]`, and the key's and the value's scale `[..., 2]`."""
        dim = keys.shape[-1]
        half = self._half_ranges(keys.device)
        transformed = torch.stack([keys, values], -2).float() @ hadamard(dim, keys.device)
        step = transformed.abs().amax(-1, keepdim=True).clamp(min=TINY) / (half + 0.5)
        levels = (transformed / step).floor().clamp(-half, half - 1)
        # Not the step: with this scale the error has no part along the vector, so a large logit keeps its size.
        scales = transformed.square().sum(-1) / (transformed * (levels + 0.5)).sum(-1).clamp(min=TINY)
        key_codes, value_codes = (levels + half).int().unbind(-2)
        codes = key_codes << self.value_bits | value_codes
        return codes.to(self.code_dtype), (scales / hadamard_order(dim)).to(SCALE_DTYPE)

    def dequantize(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and the values, each fp32 `[..., D]`."""
        half = self._half_ranges(codes.device)
        levels = torch.stack([codes.int() >> self.value_bits, codes.int()], -2) & (2 * half.int() - 1)
        vectors = (levels - half + 0.5) * scales[..., None].float() @ hadamard(codes.shape[-1], codes.device)
        return vectors[..., 0, :], vectors[..., 1, :]

    def _half_ranges(self, device: torch.device) -> Tensor:
        return torch.tensor([[2.0 ** (self.key_bits - 1)], [2.0 ** (self.value_bits - 1)]], device=device)


def hadamard_order(dim: int) -> int:
    """Return the largest power of two that divides `dim`, up to `LARGEST_ORDER`."""
    return min(dim & -dim, LARGEST_ORDER)


@functools.cache
@torch.inference_mode(False)
def hadamard(dim: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Build a symmetric `[dim, dim]` with Hadamard blocks on its diagonal. Its square is `hadamard_order` times I."""
    block = torch.ones(1, 1, device="cpu")
    while len(block) < hadamard_order(dim):
        block = torch.kron(block.new_tensor([[1, 1], [1, -1]]), block)
    return torch.block_diag(*[block] * (dim // len(block))).to(device, dtype)
