"""Each fast path against its plain twin, on the device that is about to be timed."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from kvpop import kernels
from kvpop.errors import KvpopError
from kvpop.kernels.decode import reference as decode
from kvpop.kernels.future import reference as future
from kvpop.kernels.random import reference as random
from kvpop.kernels.sparse import reference as sparse
from kvpop.kernels.topk import reference as topk
from kvpop.kernels.victim import reference as victim

_LENGTH, _SLOTS, _WINDOW, _DIM = 300, 100, 16, 128
_SCALE = _DIM**-0.5
# Of the twin's largest value. Lifetimes must be equal.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


def check_kernels(device: torch.device) -> dict[str, float]:
    """Each one's largest error, over the twin's largest value."""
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
    positions = torch.arange(_LENGTH, dtype=torch.int32, device=device).expand_as(ends)
    drawing = (positions, kernels.random_streams(0, 0, 2).to(device), 4, _SLOTS, _WINDOW)
    yield "random lifetimes", kernels.random_lifetimes(*drawing), random.random_lifetimes(*drawing), 0
    now = positions.new_full((1, 1, 1), _LENGTH)
    choosing = (ranking[0], positions, now, torch.full_like(now, 4), _WINDOW)
    yield "the choice of a slot", kernels.victim_slot(*choosing), victim.victim_slot(*choosing), 0

    for dtype, tolerance in _TOLERANCES.items():
        query, keys, values = (randn(1, heads, _LENGTH, _DIM).to(device, dtype) for heads in (8, 2, 2))
        ours, twin = (
            _with_gradients(attend, query, keys, values, ends)
            for attend in (kernels.sparse_attention, sparse.sparse_attention)
        )
        found = {f"sparse attention's {name}": (ours[name], twin[name]) for name in twin}
        looking_back = (query, keys, twin["LSE"], _SCALE, _WINDOW)
        found["target"] = kernels.future_attention(*looking_back), future.future_attention(*looking_back)
        lengths = torch.tensor([_LENGTH - 7], dtype=torch.int32, device=device)
        even = (query[:, :, :1], keys, values, lengths, _SCALE, None)
        bounds = torch.tensor([0, _SLOTS, 2 * _LENGTH], device=device)
        uneven = (
            even[0],
            keys.flatten(1, 2)[:, None],
            values.flatten(1, 2)[:, None],
            lengths,
            _SCALE,
            bounds,
        )
        for name, cache in (("decoding", even), ("decoding of uneven heads", uneven)):
            found[name] = kernels.decode_attention(*cache), decode.decode_attention(*cache)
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
