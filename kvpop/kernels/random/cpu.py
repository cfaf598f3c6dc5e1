"""Random eviction on CPU: the candidates' keys lie packed, so that a round is one vectorised scan."""

import numpy as np
import torch
from torch import Tensor

from kvpop.kernels.cpu_compile import compiled
from kvpop.kernels.lifetimes import ends_without_eviction
from kvpop.kernels.random.draws import FIRST_MULTIPLIER, SECOND_MULTIPLIER, round_keys, token_keys


def random_lifetimes(
    positions: Tensor, streams: Tensor, protected: int, slots: int, window: int, expiry: Tensor | None = None
) -> Tensor:
    """The CPU path of `kvpop.kernels.random_lifetimes`."""
    ends = ends_without_eviction(positions, expiry)
    rounds = round_keys(streams[:, None], positions).to(torch.uint32)
    tensors = (rounds, token_keys(positions).to(torch.uint32), positions < protected, ends)
    arrays = [tensor.flatten(0, 1).contiguous().numpy() for tensor in tensors]
    for row_rounds, row_keys, row_protected, row_ends in zip(*arrays, strict=True):
        _walk(row_rounds, row_keys, row_protected, row_ends, slots - window, window)
    return ends


@compiled
def _walk(
    rounds: np.ndarray, keys: np.ndarray, protected: np.ndarray, ends: np.ndarray, capacity: int, window: int
) -> None:
    """Fill one head's `ends` `[N]`."""
    length = len(ends)
    # The candidates are the held tokens that are not protected.
    candidates = np.empty(length, np.int32)
    candidate_keys = np.empty(length, np.uint32)
    place_of = np.empty(length, np.int32)
    held = count = oldest = 0
    for now in range(window, length):
        newcomer = now - window
        held += 1
        if not protected[newcomer]:
            candidates[count], candidate_keys[count], place_of[newcomer] = newcomer, keys[newcomer], count
            count += 1
        while ends[oldest] < now:
            oldest += 1
        # An expiry frees the place that the newcomer needs, so at most one token dies in a step.
        if ends[oldest] == now:
            victim = oldest
        elif held <= capacity:
            continue
        elif count:
            victim = candidates[_lowest_draw(candidate_keys, count, rounds[now])]
        else:
            victim = oldest
        ends[victim] = now
        held -= 1
        if not protected[victim]:
            count -= 1
            place, moved = place_of[victim], candidates[count]
            candidates[place], candidate_keys[place], place_of[moved] = moved, keys[moved], place


@compiled
def _lowest_draw(keys: np.ndarray, count: int, round_key: np.uint32) -> int:
    """Where the lowest draw lies among the first `count` keys."""
    # The place rides below the draw: a plain minimum vectorises, an argmin does not.
    lowest = np.int64(2**63 - 1)
    for place in range(count):
        bits = np.uint32(keys[place] ^ round_key)
        bits = np.uint32(np.uint32(bits ^ (bits >> 16)) * np.uint32(FIRST_MULTIPLIER))
        bits = np.uint32(np.uint32(bits ^ (bits >> 15)) * np.uint32(SECOND_MULTIPLIER))
        lowest = min(lowest, (np.int64(bits ^ (bits >> 15)) << 31) | place)
    return int(lowest & (2**31 - 1))
