"""Each fast path against its plain twin, on the device that is about to be timed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvpop import kernels
from kvpop.bench.samples import dirty_layer, requests_of
from kvpop.errors import KvpopError
from kvpop.kernels.future import reference as future
from kvpop.kernels.paged import reference as paged
from kvpop.kernels.sparse import reference as sparse
from kvpop.kernels.topk import reference as topk

_LENGTH = 300
_SLOTS = 100
_WINDOW = 16
_DIM = 128
_SCALE = _DIM**-0.5
# Of the twin's largest value. Lifetimes must be equal.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


def check_kernels(device: torch.device) -> dict[str, float]:
    """Return each kernel's largest error, over the twin's largest value."""
    errors = {}
    for name, found, expected, tolerance in _cases(device):
        finite = expected.isfinite()
        difference = torch.where(finite | (found != expected), found.double() - expected, 0)
        errors[name] = float(difference.abs().max() / expected[finite].abs().max())
        if not errors[name] <= tolerance:
            raise KvpopError(
                f"On {device}, {name} is off its plain twin by {errors[name]:.2g} of the largest value, so nothing "
                "was timed. Run `pytest tests/kernels`, and report it with your torch and triton versions."
            )
    return errors


def _cases(device: torch.device) -> Iterator[tuple[str, Tensor, Tensor, float]]:
    randn = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    ranking = (randn(1, 2, _LENGTH).to(device, torch.float64), _SLOTS, _WINDOW)
    ends = topk.running_topk(*ranking).ends
    yield "running top-k", kernels.running_topk(*ranking).ends, ends, 0

    for dtype, tolerance in _TOLERANCES.items():
        query, keys, values = (randn(1, heads, _LENGTH, _DIM).to(device, dtype) for heads in (8, 2, 2))
        ours, twin = (
            _with_gradients(attend, query, keys, values, ends)
            for attend in (kernels.sparse_attention, sparse.sparse_attention)
        )
        found = {f"sparse attention's {name}": (ours[name], twin[name]) for name in twin}
        looking_back = (query, keys, twin["LSE"], _SCALE, _WINDOW)
        found["target"] = kernels.future_attention(*looking_back), future.future_attention(*looking_back)
        rope = kernels.Rope(0.8 ** torch.arange(_DIM // 2, device=device), _LENGTH // 3)
        layers: dict[str, dict[str, Any]] = {
            "under scores": {},
            "under random draws": {"streams": kernels.random_streams(0, 0, 2).to(device)},
            "at 4 bits past the trained length": {"quantizer": kernels.Quantizer(4, 4), "rope": rope},
        }
        # Sums of these are exact in any order, so both sides round them to the same levels.
        coarse = [(each * 16).round() / 16 for each in (keys, values)]
        for name, settings in layers.items():
            outputs = (
                _through_pages(path, query, coarse[0], coarse[1], ranking[0], **settings)
                for path in (kernels, paged)
            )
            found |= dict(zip((f"a chunk {name}", f"a step {name}"), zip(*outputs, strict=True), strict=True))
        for name, pair in found.items():
            yield f"{name} in {dtype}", *pair, tolerance


def _with_gradients(
    attend: Callable[..., tuple[Tensor, Tensor]], query: Tensor, keys: Tensor, values: Tensor, ends: Tensor
) -> dict[str, Tensor]:
    vectors = [tensor.clone().requires_grad_() for tensor in (query, keys, values)]
    out, lse = attend(*vectors, ends, _SCALE)
    gradients = torch.autograd.grad(out, vectors, query)
    names = ("output", "LSE", "query gradient", "key gradient", "value gradient")
    return dict(zip(names, (out.detach(), lse.detach(), *gradients), strict=True))


def _through_pages(
    path: Any,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    priorities: Tensor,
    streams: Tensor | None = None,
    quantizer: kernels.Quantizer | None = None,
    rope: kernels.Rope | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the outputs of two chunks and of the step after them, in uneven heads."""
    vectors = [each[0].transpose(0, 1) for each in (query, keys, values)]
    layer = dirty_layer(
        2, [_SLOTS // 3, _SLOTS], _WINDOW, keys, kernels.Attention(_SCALE, rope=rope), quantizer
    )
    layer = layer._replace(streams=streams)
    priorities = priorities.to(layer.view("priorities").dtype)
    out = query.new_zeros(vectors[0].shape)
    for seen, stop in ((0, _LENGTH // 2), (_LENGTH // 2, _LENGTH - 1), (_LENGTH - 1, _LENGTH)):
        call = (
            layer,
            requests_of([1], [stop - seen], [seen], 4, keys.device),
            *(x[seen:stop] for x in (*vectors, out)),
        )
        if stop < _LENGTH:
            path.paged_chunk(*call, priorities[0, :, seen:stop], 0)
        else:
            path.paged_step(*call)
    return out[:-1], out[-1]
