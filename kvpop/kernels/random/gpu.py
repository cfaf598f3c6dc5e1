"""Random eviction in Triton: a program walks one head, with the held tokens in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvpop.kernels.lifetimes import ends_without_eviction
from kvpop.kernels.random.draws import FIRST_MULTIPLIER, SECOND_MULTIPLIER, round_keys, token_keys

_FIRST_MULTIPLIER = tl.constexpr(FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(SECOND_MULTIPLIER)
_TOKEN_BITS = tl.constexpr(30)
_TOKEN_MASK = tl.constexpr(2**30 - 1)


def random_lifetimes(
    positions: Tensor, streams: Tensor, protected: int, slots: int, window: int, expiry: Tensor | None = None
) -> Tensor:
    """The CUDA path of `kvpop.kernels.random_lifetimes`."""
    ends = ends_without_eviction(positions, expiry)
    batch, heads, length = ends.shape
    if length <= slots:
        return ends
    lanes = max(32, triton.next_power_of_2(slots - window))
    with torch.cuda.device_of(ends):
        _walk_kernel[(batch * heads,)](
            round_keys(streams[:, None], positions).contiguous(),
            token_keys(positions).contiguous(),
            (positions < protected).sum(-1, dtype=torch.int32).contiguous(),
            # A copy, so that the kernel never reads what it writes.
            None if expiry is None else ends.clone(),
            ends,
            *(length, slots - window, window),
            LANES=lanes,
            num_warps=min(16, triton.cdiv(lanes, 256)),
        )
    return ends


@triton.jit(do_not_specialize=["length", "capacity", "window"])
def _walk_kernel(
    rounds_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    protected_ptr: tl.tensor,
    expiry_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    length: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * length
    protected = tl.load(protected_ptr + tl.program_id(0))
    lanes = tl.arange(0, LANES)
    tokens = tl.full([LANES], -1, tl.int32)
    keys = tl.zeros([LANES], tl.uint32)
    held = length * 0
    due = length * 0
    for now in range(window, length):
        newcomer = now - window
        key = tl.load(keys_ptr + start + newcomer).to(tl.uint32)
        if expiry_ptr is not None:  # noqa: SIM102 (this test is decided at compile time, the next is not)
            if tl.load(expiry_ptr + start + due) == now:
                held -= tl.sum((tokens == due).to(tl.int32), 0)
                tokens = tl.where(tokens == due, -1, tokens)
                due += 1
        if held < capacity:
            taken = lanes == tl.min(tl.where(tokens < 0, lanes, LANES), 0)
            held += 1
        else:
            round_key = tl.load(rounds_ptr + start + now).to(tl.uint32)
            lowest = tl.min(_standing(tokens, keys ^ round_key, protected), 0)
            lowest = tl.minimum(lowest, _standing(newcomer, key ^ round_key, protected))
            victim = (lowest & _TOKEN_MASK).to(tl.int32)
            tl.store(ends_ptr + start + victim, now)
            taken = tokens == victim
        tokens = tl.where(taken, newcomer, tokens)
        keys = tl.where(taken, key, keys)


@triton.jit
def _standing(tokens: tl.tensor, bits: tl.tensor, protected: tl.tensor) -> tl.tensor:
    """An int64 whose minimum names the victim: by draw, then protected tokens by age, then empty lanes."""
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 15)) * _SECOND_MULTIPLIER
    draws = (bits ^ (bits >> 15)).to(tl.int64)
    draws = tl.where(tokens < protected, tl.full([], 2**32, tl.int64), draws)
    return (draws << _TOKEN_BITS) | (tokens & _TOKEN_MASK)
