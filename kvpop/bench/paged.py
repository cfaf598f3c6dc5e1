"""The kernels that work in pages, beside PyTorch's attention, with four query heads to a KV head."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional
from transformers import PreTrainedModel

from kvpop.bench.attention import DIM, GROUP, KV_HEADS, SCALE, AttentionInputs, dense_flash, timed
from kvpop.bench.floors import dtype_name, floor_seconds, pairs
from kvpop.bench.results import Cost, Figure, Ratio, RatioTarget, Result
from kvpop.bench.samples import dirty_layer, requests_of
from kvpop.bench.timing import interleaved
from kvpop.bench.workload import BATCH, Workload
from kvpop.kernels import Attention, Quantizer, paged_chunk, paged_step

LENGTH = 8_192
_BATCH = {"cpu": BATCH, "cuda": 64}


def prefill(model: PreTrainedModel, workload: Workload) -> Result:
    """Time a prompt's first chunk in bf16. Ours also evicts and writes the page; flash attention only attends."""
    length = workload.length(LENGTH)
    budget = workload.budget
    device = model.device
    heads = AttentionInputs.draw(length, device)
    query, keys, values = (vectors[0].transpose(0, 1).contiguous() for vectors in heads[:3])
    requests = requests_of([0], [length], [0], budget.sinks, device)

    def reading(quantizer: Quantizer | None) -> Callable[[], object]:
        layer = dirty_layer(
            1, [budget.slots] * keys.shape[1], budget.window, keys, Attention(SCALE), quantizer
        )
        priorities = heads.priorities[0].to(layer.view("priorities").dtype)
        return partial(
            paged_chunk, layer, requests, query, keys, values, torch.zeros_like(query), priorities, 0
        )

    ours = {"16 bits": reading(None), "4 bits": reading(Quantizer(4, budget.sinks))}
    costs = dict.fromkeys(ours, heads.cost(pairs(length, budget.slots), 2))
    costs["dense SDPA"] = heads.cost(pairs(length), 2)
    times = timed({"dense SDPA": partial(dense_flash, *heads[:3]), **ours}, costs, device, workload)
    return Result(
        f"Prefill attention, {length:,} tokens, {budget.slots:,} slots",
        [Ratio.of(times["dense SDPA"], times[name], RatioTarget("at least", 1, "cuda")) for name in ours],
    )


def decode(model: PreTrainedModel, workload: Workload) -> Result:
    """Time a step in the model's dtype. Ours also evicts a token and writes one; SDPA only attends."""
    slots = workload.budget.slots
    device = model.device
    batch = _BATCH[device.type]
    heads = KV_HEADS["cuda"]
    randn = partial(torch.randn, device=device, dtype=model.dtype)
    query, keys, values = randn(batch, heads * GROUP, 1, DIM), *randn(2, batch, heads, slots, DIM)

    def stepping(sizes: list[int]) -> Callable[[], object]:
        layer = dirty_layer(batch, sizes, min(workload.budget.window, sizes[0] - 1), query, Attention(SCALE))
        for name in ("keys", "values", "priorities"):
            layer.view(name).normal_()
        layer.view("positions").copy_(torch.cat([torch.arange(size) for size in sizes]))
        requests = requests_of(list(range(batch)), [1] * batch, [max(sizes)] * batch, 0, device)
        tokens = query[:, :, 0], *randn(2, batch, heads, DIM), query.new_zeros(query[:, :, 0].shape)

        def step() -> None:
            paged_step(layer, requests, *tokens)
            requests.seen.add_(1)

        return step

    rivals: dict[str, Callable[[], object]] = {
        "SDPA": partial(functional.scaled_dot_product_attention, query, keys, values, enable_gqa=True),
        "even heads": stepping([slots] * heads),
        "uneven heads": stepping([(2 * head + 1) * slots // heads for head in range(heads)]),
    }
    costs = dict.fromkeys(rivals, Cost(4 * GROUP * keys.numel(), 2 * keys.nbytes, dtype_name(model.dtype)))
    times = interleaved(rivals, device, rounds=workload.rounds, calls=workload.steps, warm_up=1, costs=costs)
    sdpa = times.pop("SDPA")
    streaming = Figure(
        "reading the cache at the device's bandwidth", "seconds", [floor_seconds(costs["SDPA"], device)]
    )
    share = Ratio.of(streaming, times["even heads"], RatioTarget("at least", 0.7, "cuda"))
    return Result(
        f"Decode attention, batch {batch}, {heads} KV heads of {slots:,} slots",
        [*(Ratio.of(sdpa, time) for time in times.values()), share],
    )
