"""Training's attention kernels beside PyTorch's, in bf16, with four query heads to a KV head."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from transformers import PreTrainedModel

from kvpop.bench.floors import pairs
from kvpop.bench.results import Cost, Figure, Ratio, RatioTarget, Result
from kvpop.bench.timing import interleaved
from kvpop.bench.workload import Workload
from kvpop.kernels import Attention, running_topk, sparse_attention
from kvpop.policy import LayerRule
from kvpop.scorers.target import attention_target

LENGTH = 16_384
KV_HEADS = {"cpu": 1, "cuda": 8}
GROUP = 4
DIM = 128
SCALE = DIM**-0.5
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
            randn(1, count, length, DIM).to(device, torch.bfloat16) for count in (heads * GROUP, heads, heads)
        ]
        return cls(*vectors, priorities=randn(1, heads, length).to(device, torch.float64))  # type: ignore[misc]

    def cost(self, seen: int, products: int) -> Cost:
        """Return the cost of so many matmuls over the `seen` pairs of each head."""
        nbytes = 2 * self.query.nbytes + self.keys.nbytes + self.values.nbytes
        return Cost(2 * products * seen * DIM * self.query.shape[1], nbytes, "bfloat16")


def sparse_forward(model: PreTrainedModel, workload: Workload) -> Result:
    length = workload.length(LENGTH)
    budget = workload.budget
    heads = AttentionInputs.draw(length, model.device)

    def sparse() -> None:
        ends = running_topk(heads.priorities, budget.slots, budget.window).ends
        sparse_attention(*heads[:3], ends, SCALE)

    costs = {_DENSE: heads.cost(pairs(length), 2), "sparse": heads.cost(pairs(length, budget.slots), 2)}
    times = timed({_DENSE: partial(dense_flash, *heads[:3]), "sparse": sparse}, costs, model.device, workload)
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
        "sparse": lambda query, keys, values: sparse_attention(query, keys, values, ends, SCALE)[0],
        _DENSE: dense_flash,
    }
    if model.device.type == "cuda":
        mask = flex_mask(ends, GROUP, torch.compile(create_block_mask))
        forwards["FlexAttention"] = partial(torch.compile(flex_attention), block_mask=mask, enable_gqa=True)

    def both_ways(forward: Callable[..., Tensor]) -> None:
        torch.autograd.grad(forward(*vectors), vectors, gradient)

    costs = {
        name: heads.cost(pairs(length, None if name == _DENSE else budget.slots), 7) for name in forwards
    }
    rivals = {name: partial(both_ways, forward) for name, forward in forwards.items()}
    times = timed(rivals, costs, model.device, workload)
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
    _, lse = sparse_attention(*heads[:3], running_topk(heads.priorities, rule.slots, rule.window).ends, SCALE)
    rivals: dict[str, Callable[[], object]] = {
        _DENSE: partial(dense_flash, *heads[:3]),
        "target": partial(attention_target, heads.query, heads.keys, lse, Attention(SCALE), rule, 1e-6),
    }
    costs = {_DENSE: heads.cost(pairs(length), 2), "target": heads.cost(pairs(length - rule.window), 1)}
    times = timed(rivals, costs, model.device, workload)
    most = 0.7 if model.device.type == "cuda" else 0.8
    return Result(
        f"The target pass, {length:,} tokens",
        [Ratio.of(times["target"], times[_DENSE], RatioTarget("at most", most))],
    )


def dense_flash(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return functional.scaled_dot_product_attention(query, keys, values, is_causal=True, enable_gqa=True)


def timed(
    rivals: Mapping[str, Callable[[], object]],
    costs: Mapping[str, Cost],
    device: torch.device,
    workload: Workload,
) -> dict[str, Figure]:
    """Time the rivals in turn. A call takes seconds on a CPU, and milliseconds on a GPU."""
    rounds, calls = (workload.rounds, workload.steps) if device.type == "cuda" else (workload.repeats, 1)
    return interleaved(rivals, device, rounds=rounds, calls=calls, warm_up=1, costs=costs)
