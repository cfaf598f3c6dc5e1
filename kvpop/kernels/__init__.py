"""The numerical kernels. Each has a plain twin (`reference`), a CPU path (`cpu`) and a CUDA path (`gpu`).

Training's work in index space: of N tokens in order, query `q` sees token `t` exactly when `t <= q < ends[t]`,
so `ends[t] == N` means alive at the last query. The paged ones, for generation, work inside the cache's bytes.
"""

from kvpop.kernels.arithmetic import soft_capped
from kvpop.kernels.dispatch import (
    future_attention,
    paged_chunk,
    paged_step,
    running_topk,
    sparse_attention,
    uses_triton,
)
from kvpop.kernels.draws import random_draws, random_streams, uniform_draws
from kvpop.kernels.paged.arguments import Attention, PagedLayer
from kvpop.kernels.paged.quantizer import FULL_PRECISION, Quantizer
from kvpop.kernels.paged.requests import Requests
from kvpop.kernels.paged.rope import Rope
from kvpop.kernels.paged.smoothing import Smoothing
from kvpop.kernels.paged.spec import CACHE_LINE, EMPTY, LayerSlots, PageSpec
from kvpop.kernels.sparse.gates import Gates
from kvpop.kernels.topk.ranking import TopK

__all__ = [
    "CACHE_LINE",
    "EMPTY",
    "FULL_PRECISION",
    "Attention",
    "Gates",
    "LayerSlots",
    "PageSpec",
    "PagedLayer",
    "Quantizer",
    "Requests",
    "Rope",
    "Smoothing",
    "TopK",
    "future_attention",
    "paged_chunk",
    "paged_step",
    "random_draws",
    "random_streams",
    "running_topk",
    "soft_capped",
    "sparse_attention",
    "uniform_draws",
    "uses_triton",
]
