"""The numerical kernels. Each has a plain twin (`reference`), a CPU path (`cpu`) and most a CUDA path (`gpu`).

All work in index space: of N tokens in order, query `q` sees token `t` exactly when `t <= q < ends[t]`,
so `ends[t] == N` means alive at the last query.
"""

from kvpop.kernels.dispatch import (
    decode_attention,
    future_attention,
    random_lifetimes,
    running_topk,
    sparse_attention,
    victim_slot,
)
from kvpop.kernels.random.draws import random_draws, random_streams, uniform_draws
from kvpop.kernels.sparse.gates import Gates
from kvpop.kernels.topk.ranking import TopK

__all__ = [
    "Gates",
    "TopK",
    "decode_attention",
    "future_attention",
    "random_draws",
    "random_lifetimes",
    "random_streams",
    "running_topk",
    "sparse_attention",
    "uniform_draws",
    "victim_slot",
]
