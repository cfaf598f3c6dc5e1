"""The tiles that a chunk's attention visits on a GPU. They are counted on the CPU, so it needs no card."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpop.bench.floors import pairs
from kvpop.bench.results import Figure, Ratio, RatioTarget, Result
from kvpop.bench.workload import Workload
from kvpop.kernels import FULL_PRECISION, running_topk

LENGTH = 8_192
MOST_BESIDE_LIVING = 1.3


def counts(model: PreTrainedModel, workload: Workload) -> Result:
    from kvpop.kernels.paged.gpu import CHUNK_TILINGS

    length = workload.length(LENGTH)
    budget = workload.budget
    tiling = CHUNK_TILINGS.up_to_128
    living = pairs(length, budget.slots) / (tiling.queries * tiling.keys)
    least = Figure("tiles that the living pairs would fill", "count", [living])
    noise = torch.randn(length, generator=torch.Generator().manual_seed(0), device="cpu")
    ratios = []
    # Newest first, every token is seen both before and after it is rounded.
    for name, priorities in {"random priorities": noise, "newest first": torch.zeros_like(noise)}.items():
        ends = running_topk(priorities[None, None], budget.slots, budget.window).ends[0, 0]
        for bits in (FULL_PRECISION, 4):
            listed = list_lengths(ends, tiling.queries, None if bits == FULL_PRECISION else budget.window)
            tiles = int((listed / tiling.keys).ceil().sum())
            visited = Figure(f"tiles visited, {name}, {bits} bits", "count", [tiles])
            ratios.append(Ratio.of(visited, least, RatioTarget("at most", MOST_BESIDE_LIVING)))
    return Result(f"One head's attention to a chunk of {length:,} tokens in {budget.slots:,} slots", ratios)


def list_lengths(ends: Tensor, block: int, rounded_after: int | None) -> Tensor:
    """Count what `list_kernel` lists for each `block` of a first chunk, whose tokens have these `ends` `[T]`.

    With `rounded_after`, a token is rounded so many queries after its own, and counts anew from then on.
    """
    tokens = torch.arange(len(ends), device=ends.device)
    rounded_at = ends if rounded_after is None else (tokens + rounded_after).minimum(ends)
    since = torch.cat([tokens, rounded_at])
    until = torch.cat([rounded_at, ends])
    firsts = tokens[::block, None]
    return (since.maximum(firsts) < until.minimum(firsts + block)).sum(1)
