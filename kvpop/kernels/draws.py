"""Counter-based random numbers: a draw depends on where it is used, never on the draws before it."""

import hashlib

import torch
from torch import Tensor

# Both are odd, so mixing is a bijection, and below 2**31, so a product with 32 bits fits an int64.
FIRST_MULTIPLIER = 0x21F0AAAD
SECOND_MULTIPLIER = 0x735A2D97
_LOW_BITS = 0xFFFFFFFF


def random_streams(seed: int, layer: int, heads: int) -> Tensor:
    """An independent stream for each head of a layer: non-negative int64 `[heads]`."""
    digests = (
        hashlib.blake2b(f"{seed:x},{layer},{head}".encode(), digest_size=8).digest() for head in range(heads)
    )
    return torch.tensor([int.from_bytes(digest, "little") >> 1 for digest in digests], dtype=torch.int64)


def random_draws(streams: Tensor, now: Tensor | int, positions: Tensor | int) -> Tensor:
    """Uniform int64 draws in `[0, 2**32)` for the tokens at `positions`, in the round at position `now`.

    The arguments broadcast. Within one stream and round, distinct positions never tie.
    """
    tokens = token_keys(torch.as_tensor(positions, device=streams.device))
    return _mix(round_keys(streams, torch.as_tensor(now, device=streams.device)) ^ tokens)


def uniform_draws(streams: Tensor, now: Tensor | int, positions: Tensor) -> Tensor:
    """`random_draws` as float64 strictly between 0 and 1."""
    return (random_draws(streams, now, positions).double() + 0.5) / 2**32


def round_keys(streams: Tensor, now: Tensor) -> Tensor:
    """The half of a draw that all tokens of a round share: int64 in `[0, 2**32)`."""
    return _mix(_mix((now.long() ^ streams) & _LOW_BITS) ^ ((streams >> 32) & _LOW_BITS))


def token_keys(positions: Tensor) -> Tensor:
    """The half of a draw that a token keeps for life: int64 in `[0, 2**32)`."""
    return _mix(positions.long() & _LOW_BITS)


def _mix(bits: Tensor) -> Tensor:
    bits = ((bits ^ (bits >> 16)) * FIRST_MULTIPLIER) & _LOW_BITS
    bits = ((bits ^ (bits >> 15)) * SECOND_MULTIPLIER) & _LOW_BITS
    return bits ^ (bits >> 15)
