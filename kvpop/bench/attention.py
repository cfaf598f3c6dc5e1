"""The attention kernels beside PyTorch's, with four query heads to a KV head. All but decoding run in bf16."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from transformers import PreTrainedModel

from kvpop.bench.floors import dtype_name, pairs
from kvpop.bench.results import Cost, Figure, Ratio, RatioTarget, Result
from kvpop.bench.samples import dirty_layer, requests_of
from kvpop.bench.timing import interleaved
from kvpop.bench.workload import BATCH, Workload
from kvpop.kernels import Attention, new_output, paged_step, running_topk, sparse_attention
from kvpop.policy import LayerRule
from kvpop.scorers.target import attention_target

LENGTH = 16_384
KV_HEADS = {"cpu": 1, "cuda": 8}
_GROUP = 4
_DIM = 128
_SCALE = _DIM**-0.5
_DENSE = "dense SDPA"


class AttentionInputs(NamedTuple):
    """`[1, heads, S, D]`, and random priorities `[1, H, S]`, which scatter the survivors as widely as can be."""

    query: Tensor
    keys: Tensor
    values: Tensor
    priorities: Tensor

    @classmethod
    def draw(cls, length: int, device: torch.device) -> "AttentionInputs":
        heads = KV_HEADS[device.type]
        randn = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        vectors = [
            randn(1, count, length, _DIM).to(device, torch.bfloat16)
            for count in (heads * _GROUP, heads, heads)
        ]
        return cls(*vectors, priorities=randn(1, heads, length).to(device, torch.float64))  # type: ignore[misc]

    def cost(self, seen: int, products: int) -> Cost:
        """Return the cost of so many matmuls over the `seen` pairs of each head."""
        nbytes = 2 * self.query.nbytes + self.keys.nbytes + self.values.nbytes
        return Cost(2 * products * seen * _DIM * self.query.shape[1], nbytes, "bfloat16")


def sparse_forward(model: PreTrainedModel, workload: Workload) -> Result:
    length = workload.length(LENGTH)
    budget = workload.budget
    heads = AttentionInputs.draw(length, model.device)

    def sparse() -> None:
        ends = running_topk(heads.priorities, budget.slots, budget.window).ends
        sparse_attention(*heads[:3], ends, _SCALE)

    costs = {_DENSE: heads.cost(pairs(length), 2), "sparse": heads.cost(pairs(length, budget.slots), 2)}
    times = _timed({_DENSE: partial(_dense, *heads[:3]), "sparse": sparse}, costs, model.device, workload)
    return Result(
        f"Sparse attention with its lifetimes, {length:,} tokens, {budget.slots:,} slots",
        [Ratio.of(times[_DENSE], times["sparse"], RatioTarget("at least", 3, "cpu"))],
    )


def sparse_backward(model: PreTrainedModel, workload: Workload) -> Result:
    """Time both passes. FlexAttention has a backward pass only on CUDA, and its mask is built outside the timing."""
    length = workload.length(LENGTH)
    budget = workload.budget
    heads = AttentionInputs.draw(length, model.device)
    ends = running_topk(heads.priorities, budget.slots, budget.window).ends
    vectors = [tensor.requires_grad_() for tensor in heads[:3]]
    gradient = torch.randn_like(heads.query)
    forwards: dict[str, Callable[..., Tensor]] = {
        "sparse": lambda query, keys, values: sparse_attention(query, keys, values, ends, _SCALE)[0],
        _DENSE: _dense,
    }
    if model.device.type == "cuda":
        mask = flex_mask(ends, _GROUP, torch.compile(create_block_mask))
        forwards["FlexAttention"] = partial(torch.compile(flex_attention), block_mask=mask, enable_gqa=True)

    def both_ways(forward: Callable[..., Tensor]) -> None:
        torch.autograd.grad(forward(*vectors), vectors, gradient)

    costs = {
        name: heads.cost(pairs(length, None if name == _DENSE else budget.slots), 7) for name in forwards
    }
    rivals = {name: partial(both_ways, forward) for name, forward in forwards.items()}
    times = _timed(rivals, costs, model.device, workload)
    ours = times.pop("sparse")
    return Result(
        f"Sparse attention, forward and backward, {length:,} tokens, {budget.slots:,} slots",
        [
            Ratio.of(time, ours, None if name == _DENSE else RatioTarget("at least", 2.5, "cuda"))
            for name, time in times.items()
        ],
    )


def flex_mask(ends: Tensor, group: int, create: Callable[..., BlockMask] = create_block_mask) -> BlockMask:
    """Return the lifetimes `[1, H, S]` as FlexAttention takes them."""
    _, heads, length = ends.shape

    def sees(row: Tensor, head: Tensor, query: Tensor, token: Tensor) -> Tensor:
        return (token <= query) & (query < ends[row, head // group, token])

    return create(sees, 1, heads * group, length, length, device=ends.device)


def target_pass(model: PreTrainedModel, workload: Workload) -> Result:
    """Time the target pass with the LSE in hand, as it is after the attention that training runs anyway."""
    length = workload.length(LENGTH)
    budget = workload.budget
    heads = AttentionInputs.draw(length, model.device)
    rule = LayerRule(0, budget.slots, budget.window)
    _, lse = sparse_attention(
        *heads[:3], running_topk(heads.priorities, rule.slots, rule.window).ends, _SCALE
    )
    rivals: dict[str, Callable[[], object]] = {
        _DENSE: partial(_dense, *heads[:3]),
        "target": partial(attention_target, heads.query, heads.keys, lse, Attention(_SCALE), rule, 1e-6),
    }
    costs = {_DENSE: heads.cost(pairs(length), 2), "target": heads.cost(pairs(length - rule.window), 1)}
    times = _timed(rivals, costs, model.device, workload)
    most = 0.7 if model.device.type == "cuda" else 0.8
    return Result(
        f"The target pass, {length:,} tokens",
        [Ratio.of(times["target"], times[_DENSE], RatioTarget("at most", most))],
    )


def decode(model: PreTrainedModel, workload: Workload) -> Result:
    """Time a step in the model's dtype. Ours also evicts a token and writes one; SDPA only attends."""
    slots = workload.budget.slots
    device = model.device
    heads = KV_HEADS["cuda"]
    randn = partial(torch.randn, device=device, dtype=model.dtype)
    query, keys, values = randn(BATCH, heads * _GROUP, 1, _DIM), *randn(2, BATCH, heads, slots, _DIM)

    def stepping(sizes: list[int]) -> Callable[[], object]:
        layer = dirty_layer(BATCH, sizes, min(workload.budget.window, sizes[0] - 1), query, Attention(_SCALE))
        for name in ("keys", "values", "priorities"):
            layer.view(name).normal_()
        layer.view("positions").copy_(torch.cat([torch.arange(size) for size in sizes]))
        requests = requests_of(list(range(BATCH)), [1] * BATCH, [max(sizes)] * BATCH, 0, device)
        tokens = query[:, :, 0], *randn(2, BATCH, heads, _DIM), new_output(query[:, :, 0])

        def step() -> None:
            paged_step(layer, requests, *tokens)
            requests.seen.add_(1)

        return step

    rivals: dict[str, Callable[[], object]] = {
        "SDPA": partial(functional.scaled_dot_product_attention, query, keys, values, enable_gqa=True),
        "even heads": stepping([slots] * heads),
        "uneven heads": stepping([(2 * head + 1) * slots // heads for head in range(heads)]),
    }
    costs = dict.fromkeys(rivals, Cost(4 * _GROUP * keys.numel(), 2 * keys.nbytes, dtype_name(model.dtype)))
    times = interleaved(rivals, device, rounds=workload.rounds, calls=workload.steps, warm_up=1, costs=costs)
    sdpa = times.pop("SDPA")
    return Result(
        f"Decode attention, batch {BATCH}, {heads} KV heads of {slots:,} slots",
        [Ratio.of(sdpa, time) for time in times.values()],
    )


def _dense(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return functional.scaled_dot_product_attention(query, keys, values, is_causal=True, enable_gqa=True)


def _timed(
    rivals: Mapping[str, Callable[[], object]],
    costs: Mapping[str, Cost],
    device: torch.device,
    workload: Workload,
) -> dict[str, Figure]:
    """Time the rivals in turn. A call takes seconds on a CPU, and milliseconds on a GPU."""
    rounds, calls = (workload.rounds, workload.steps) if device.type == "cuda" else (workload.repeats, 1)
    return interleaved(rivals, device, rounds=rounds, calls=calls, warm_up=1, costs=costs)
