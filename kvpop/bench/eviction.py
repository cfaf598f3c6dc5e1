"""The kernels that find lifetimes, beside a top-k for each query."""

from collections.abc import Callable
from functools import partial

import torch
from transformers import PreTrainedModel

from kvpop.bench.attention import KV_HEADS, LENGTH
from kvpop.bench.results import Cost, Ratio, RatioTarget, Result
from kvpop.bench.timing import interleaved
from kvpop.bench.workload import Workload
from kvpop.kernels import running_topk

_SAMPLED_QUERIES = 64
_LONGER = 10


def lifetimes(model: PreTrainedModel, workload: Workload) -> Result:
    length = workload.length(LENGTH)
    device = model.device
    heads = KV_HEADS[model.device.type]
    slots = workload.budget.slots
    window = workload.budget.window
    long = torch.randn(1, heads, _LONGER * length, generator=torch.Generator().manual_seed(0)).to(
        device, torch.float64
    )
    short = long[..., :length].contiguous()
    sample = torch.linspace(slots, length - 1, _SAMPLED_QUERIES).long().tolist()

    def each_query() -> None:
        for query in sample:
            short[..., : query - window + 1].topk(slots - window, sorted=False)

    rivals: dict[str, Callable[[], object]] = {
        "running top-k": partial(running_topk, short, slots, window),
        f"{_LONGER} times the length": partial(running_topk, long, slots, window),
        "torch.topk": each_query,
    }
    # A priority in; a lifetime and a cutoff out.
    costs = {
        name: Cost(0, 16 * (long if "length" in name else short).numel(), "float32")
        for name in list(rivals)[:2]
    }
    times = interleaved(rivals, device, rounds=workload.rounds, calls=1, warm_up=1, costs=costs)
    ours, longer, sampled = times.values()
    return Result(
        f"Lifetimes of {length:,} tokens in {slots:,} slots; torch.topk is scaled up from {len(sample)} queries",
        [
            Ratio.of(
                sampled.scaled((length - slots) / len(sample)), ours, RatioTarget("at least", 100, "cpu")
            ),
            Ratio.of(longer, ours, RatioTarget("at most", 15, "cpu")),
        ],
    )
