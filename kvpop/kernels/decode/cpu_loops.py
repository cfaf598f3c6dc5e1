"""Decode attention as compiled loops, which read each key and value once and take uneven heads in one call.

`query` and `out` are `[b, H, G, D]`, `keys` and `values` `[b, all slots, D]`, and `weights` `[b, G, all slots]`.
Four slots at a time keep the vector units busy; a head's last slot stands in for those it lacks.
"""

import numpy as np
import torch
from numba import uintp
from torch import Tensor

from kvpop.kernels.arithmetic import LN_2
from kvpop.kernels.cpu_softmax import vector_loop

# exp2() of anything lower would make denormals, which are slow.
_LOWEST_EXPONENT = np.float32(-80)


def attend(
    query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, scale: float, bounds: Tensor
) -> Tensor:
    """All in fp32 and contiguous. Returns `[b, H, G, D]`."""
    weights, out = query.new_zeros(len(query), query.shape[2], keys.shape[1]), torch.zeros_like(query)
    spans = lengths.numpy(), bounds.numpy()
    _exponents((query * (scale / LN_2)).numpy(), keys.numpy(), *spans, weights.numpy())
    # numba's own exp2() is not vectorised.
    _mix(weights.exp2_().numpy(), values.numpy(), *spans, out.numpy())
    return out


@vector_loop
def _exponents(
    query: np.ndarray, keys: np.ndarray, lengths: np.ndarray, bounds: np.ndarray, weights: np.ndarray
) -> None:
    for row, head in np.ndindex(query.shape[:2]):
        first, stop = bounds[head], min(bounds[head + 1], bounds[head] + lengths[row])
        asking, held, logits = query[row, head], keys[row], weights[row]
        peaks = np.full(len(asking), -np.inf, np.float32)
        for slot in range(first, stop, 4):
            s0, s1, s2, s3 = _four(slot, stop)
            for member in range(len(asking)):
                l0 = l1 = l2 = l3 = np.float32(0)
                for dim in range(held.shape[1]):
                    x = asking[member, dim]
                    l0 += x * held[s0, dim]
                    l1 += x * held[s1, dim]
                    l2 += x * held[s2, dim]
                    l3 += x * held[s3, dim]
                logits[member, s0], logits[member, s1], logits[member, s2], logits[member, s3] = (
                    l0,
                    l1,
                    l2,
                    l3,
                )
                peaks[member] = max(peaks[member], max(max(l0, l1), max(l2, l3)))
        for member, peak in enumerate(peaks):
            own = logits[member, first:stop]
            for slot in range(len(own)):
                own[slot] = _LOWEST_EXPONENT if own[slot] - peak < _LOWEST_EXPONENT else own[slot] - peak


@vector_loop
def _mix(
    weights: np.ndarray, values: np.ndarray, lengths: np.ndarray, bounds: np.ndarray, out: np.ndarray
) -> None:
    for row, head in np.ndindex(out.shape[:2]):
        first, stop = bounds[head], min(bounds[head + 1], bounds[head] + lengths[row])
        held, own = values[row], weights[row]
        sums, totals = np.zeros(out.shape[2:], np.float32), np.zeros(out.shape[2], np.float32)
        for slot in range(first, stop, 4):
            s0, s1, s2, s3 = _four(slot, stop)
            for member in range(len(sums)):
                w0, w1 = own[member, s0], own[member, s1] * np.float32(s1 > s0)
                w2, w3 = own[member, s2] * np.float32(s2 > s1), own[member, s3] * np.float32(s3 > s2)
                totals[member] += w0 + w1 + w2 + w3
                for dim in range(held.shape[1]):
                    sums[member, dim] += (
                        w0 * held[s0, dim] + w1 * held[s1, dim] + w2 * held[s2, dim] + w3 * held[s3, dim]
                    )
        for member, dim in np.ndindex(sums.shape):
            out[row, head, member, dim] = sums[member, dim] / totals[member]


@vector_loop
def _four(slot: int, stop: int) -> tuple[np.uintp, ...]:
    # Unsigned, or numba checks each index for a negative one.
    last = stop - 1
    return uintp(slot), uintp(min(slot + 1, last)), uintp(min(slot + 2, last)), uintp(min(slot + 3, last))
