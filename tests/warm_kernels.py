"""Compile the CPU kernels that most tests use, so that test workers find them on disk and do not each compile them.

Usage: python tests/warm_kernels.py
"""

import torch

from kvpop import kernels
from kvpop.bench.samples import dirty_layer, requests_of

# numba compiles once for each dtype and width, whatever the sizes.
PAGED_VARIANTS = [(torch.float32, 16), (torch.float32, 4), (torch.float32, 8), (torch.bfloat16, 16)]
LENGTH = 12
SLOTS = 8
WINDOW = 2


def warm_training():
    vectors = torch.zeros(1, 1, LENGTH, 16, requires_grad=True)
    ends = kernels.running_topk(torch.zeros(1, 1, LENGTH), SLOTS, WINDOW).ends
    out, lse = kernels.sparse_attention(vectors, vectors, vectors, ends, 1.0)
    out.sum().backward()
    kernels.future_attention(vectors, vectors, lse, 1.0, WINDOW)


def warm_paged(dtype, bits):
    vectors = torch.zeros(LENGTH, 1, 16, dtype=dtype)
    quantizer = None if bits == kernels.FULL_PRECISION else kernels.Quantizer(bits, 0)
    layer = dirty_layer(1, [SLOTS], WINDOW, vectors, kernels.Attention(1.0), quantizer)
    tensors = (vectors, vectors, vectors, torch.zeros(vectors.shape))
    priorities = layer.view("priorities").new_zeros(1, LENGTH)
    kernels.paged_chunk(layer, requests_of([0], [LENGTH], [0], 0, "cpu"), *tensors, priorities, 0)
    kernels.paged_step(layer, requests_of([0], [1], [LENGTH], 0, "cpu"), *tensors)


def warm_kernels(paged_variants=PAGED_VARIANTS):
    warm_training()
    for dtype, bits in paged_variants:
        warm_paged(dtype, bits)


if __name__ == "__main__":
    warm_kernels()
