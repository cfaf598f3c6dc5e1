"""The least time that a piece of work could take: its operations and bytes, at this device's own rates."""

import functools
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from kvpop.bench.results import Cost
from kvpop.bench.timing import interleaved
from kvpop.hf.configs import shape_of
from kvpop.kernels import FULL_PRECISION
from kvpop.policy import Budget

_MATRIX = {"cpu": 1024, "cuda": 8192}
# Larger than any cache.
_STREAMED_BYTES = 1 << 28


def floor_seconds(cost: Cost, device: torch.device) -> float:
    return max(
        cost.operations / _operations_per_second(device, cost.dtype), cost.nbytes / _bytes_per_second(device)
    )


@functools.cache
def _operations_per_second(device: torch.device, dtype: str) -> float:
    size = _MATRIX[device.type]
    left, right = torch.randn(2, size, size, device=device)
    torch_dtype = getattr(torch, dtype)
    matmuls = [functools.partial(torch.mm, left.to(torch_dtype), right.to(torch_dtype))]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        # torch gives fp32 matmuls to MKL, which on AMD processors is slower than oneDNN.
        matmuls.append(
            functools.partial(torch.ops.mkldnn._linear_pointwise, left, right, None, "none", [], "")
        )
    return 2 * size**3 / min(_best_time(matmul, device) for matmul in matmuls)


@functools.cache
def _bytes_per_second(device: torch.device) -> float:
    return _STREAMED_BYTES / _best_time(torch.ones(_STREAMED_BYTES // 4, device=device).sum, device)


def _best_time(work: Callable[[], object], device: torch.device) -> float:
    times = interleaved({"work": work}, device, rounds=3, calls=2, warm_up=1)
    return min(times["work"].samples)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def pairs(length: int, slots: int | None = None) -> int:
    """Count the pairs of a query and a key that it sees, in one head."""
    slots = min(length, slots or length)
    return slots * (slots + 1) // 2 + (length - slots) * slots


def forward_cost(model: PreTrainedModel, length: int, budget: Budget | None = None) -> Cost:
    """Work out the cost of the layers' pass over one sequence, dense or under `budget`."""
    shape = shape_of(model.config)
    weights = _parameter_count(model.get_decoder().layers)
    seen = sum(pairs(length, slots) for slots in _head_slots(model, length, budget))
    attention = 4 * seen * shape.head_dim * shape.query_heads // shape.kv_heads
    return Cost(2 * weights * length + attention, weights * model.dtype.itemsize, dtype_name(model.dtype))


def step_cost(model: PreTrainedModel, batch: int, position: int, budget: Budget | None = None) -> Cost:
    """Work out the cost of one decoding step, which reads every weight and every held token once."""
    shape = shape_of(model.config)
    weights = _parameter_count(model.get_decoder().layers) + _parameter_count(model.get_output_embeddings())
    held = 2 * shape.head_dim * sum(_head_slots(model, position, budget))
    operations = 2 * batch * (weights + held * shape.query_heads // shape.kv_heads)
    itemsize = model.dtype.itemsize
    bits = 8 * itemsize if budget is None or budget.bits == FULL_PRECISION else budget.bits
    cache_bytes = held * bits // 8
    return Cost(operations, weights * itemsize + batch * cache_bytes, dtype_name(model.dtype))


def _head_slots(model: PreTrainedModel, length: int, budget: Budget | None) -> list[int]:
    shape = shape_of(model.config)
    visible = [min(length, sliding_window or length) for sliding_window in shape.sliding_windows]
    limits = torch.tensor(visible)[:, None]
    slots = torch.full((1, shape.kv_heads), length) if budget is None else budget.head_slots(shape)
    return slots.minimum(limits).flatten().tolist()


def _parameter_count(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
