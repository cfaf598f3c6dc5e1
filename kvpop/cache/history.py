"""What each sequence has seen, in a few numbers, so that a later turn can be held against it."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.kernels import random_draws

UNKNOWN = -1
"""The checksum of tokens that a file does not record. A row of the right length is taken to hold them."""
EMBEDDED = -2
"""The checksum of tokens that came as embeddings. No row of tokens is taken to hold them."""
REWRITTEN = 16
"""A chat template may write so many of a prompt's last tokens anew in the next turn, such as an opening `<think>`."""


class Rows(NamedTuple):
    """Int64 counters, each `[batch]`. Padding counts only in `columns`, which is the same in every row.

    The opening is what names a conversation: its first prompt, less the tokens that may be `REWRITTEN`.
    """

    lengths: Tensor
    columns: Tensor
    protected: Tensor
    checksums: Tensor
    opening_lengths: Tensor
    opening_checksums: Tensor

    @classmethod
    def before(cls, input_ids: Tensor | None, real: Tensor, protected: list[int]) -> "Rows":
        """Build the counters before a first prompt `[b, T]`, which is `real` where it is not padding."""
        lengths = real.sum(1)
        opening = (lengths - REWRITTEN).maximum((lengths + 1) // 2)
        zeros = torch.zeros_like(lengths)
        sums = zeros + EMBEDDED
        if input_ids is not None:
            sums = _prefix_checksums(input_ids, real).gather(1, opening[:, None]).flatten()
        return cls(
            lengths=zeros,
            columns=zeros,
            protected=torch.tensor(protected),
            checksums=zeros,
            opening_lengths=opening,
            opening_checksums=sums,
        )

    def select(self, index: Tensor, device: torch.device) -> "Rows":
        rows = Rows(*(tensor.to(device)[index.to(device)] for tensor in self))
        for tensor in rows:
            torch._dynamo.mark_static_address(tensor)
        return rows

    def advance(self, input_ids: Tensor | None, real: Tensor) -> None:
        if input_ids is None:
            self.checksums.fill_(EMBEDDED)
        else:
            added = _token_checksums(input_ids, real, self.lengths[:, None]).sum(1)
            self.checksums.add_(added * (self.checksums >= 0))
        self.lengths.add_(real.sum(1))
        self.columns.add_(real.shape[1])

    def seen_in(self, input_ids: Tensor | None, real: Tensor) -> Tensor:
        """Say whether each row given begins with all that each sequence has seen, however padded: `[b, batch]`."""
        as_many = real[:, : int(self.columns[0])].sum(1, keepdim=True) == self.lengths
        # Without the tokens, a row can only be taken for the sequence in its own place.
        own = torch.eye(len(real)).to(as_many) if len(real) == len(self.lengths) else len(self.lengths) == 1
        if input_ids is None:
            return as_many & own
        verified = _begins(input_ids, real, self.lengths, self.checksums)
        return verified.where(self.checksums != UNKNOWN, as_many & own)

    def opening_in(self, input_ids: Tensor, real: Tensor) -> Tensor:
        known = self.checksums >= 0
        return known & _begins(input_ids, real, self.opening_lengths, self.opening_checksums)


def _token_checksums(input_ids: Tensor, real: Tensor, seen: Tensor | int) -> Tensor:
    stream = real.new_ones((), dtype=torch.int64)
    positions = real.cumsum(1) + (seen - 1)
    return random_draws(stream, positions, input_ids.to(real.device)) * real


def _prefix_checksums(input_ids: Tensor, real: Tensor) -> Tensor:
    """Return `[b, T + 1]`: the checksums of each row's first so many real tokens."""
    terms = _token_checksums(input_ids, real, 0)
    return terms.new_zeros(len(real), real.shape[1] + 1).scatter_add_(1, real.cumsum(1), terms).cumsum(1)


def _begins(input_ids: Tensor, real: Tensor, lengths: Tensor, checksums: Tensor) -> Tensor:
    found = _prefix_checksums(input_ids, real)[:, lengths.clamp(max=real.shape[1])]
    return (found == checksums) & (lengths <= real.sum(1, keepdim=True))
