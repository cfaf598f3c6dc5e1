"""How far a model's predictions are from the dense model's."""

import torch
from torch import Tensor

from kvpop.hf.head import TOKENS_AT_ONCE, OutputHead


@torch.no_grad()
def divergence(
    dense: Tensor, dense_head: OutputHead, sparse: Tensor, sparse_head: OutputHead
) -> tuple[Tensor, Tensor]:
    """Compute KL(dense ‖ sparse) and top-1 agreement, `[n]` each, from hidden states `[n, C]`."""
    kl = []
    agreement = []
    for dense_part, sparse_part in zip(
        dense.split(TOKENS_AT_ONCE), sparse.split(TOKENS_AT_ONCE), strict=True
    ):
        expected = dense_head.log_probs(dense_part)
        actual = sparse_head.log_probs(sparse_part)
        agreement.append(expected.argmax(-1) == actual.argmax(-1))
        # In place, since each of these has a column for every token of the vocabulary.
        log_ratio = actual.neg_().add_(expected)
        kl.append(log_ratio.mul_(expected.exp_()).sum(-1))
    return torch.cat(kl), torch.cat(agreement).float()
