"""The losses on scores, and the KL on predictions."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from kvpop.hf.head import TOKENS_AT_ONCE, OutputHead
from kvpop.kernels import TopK
from kvpop.policy import LayerRule
from kvpop.scorers.target import band_queries

NOT_FINITE = "The {} is not finite at step {}. Lower the learning rate, and resume from the last checkpoint."
_CENTRING_WEIGHT = 0.05


def listwise_loss(scores: Tensor, by_age: Tensor, rule: LayerRule, protected: int) -> Tensor:
    """KL between two softmaxes over a document's tokens: of the target, and of the `scores` `[b, H, S]`.

    There is one for each band of `by_age` `[bands, b, H, S]`. Within a band all tokens are seen at like ages, so
    the late ones do not look better for having only near queries. A token weighs as much as it has queries there.
    """
    queries = band_queries(rule, scores.shape[-1], scores.device)[..., protected:]
    counted = queries > 0
    exposure = queries.clamp(min=1).log().masked_fill(~counted, -1e9)
    wanted = (by_age[..., protected:] + exposure).log_softmax(-1)
    given = (scores[..., protected:].float() + exposure).log_softmax(-1)
    losses = (wanted.exp() * counted * (wanted - given)).sum(-1)
    tokens = counted.sum(-1)
    return (losses * tokens / tokens.sum().clamp(min=1)).sum(0).mean()


def centring_loss(scores: Tensor, protected: int) -> Tensor:
    """Draw each head's mean of the `scores` `[b, H, S]` to 0. The listwise loss leaves it free."""
    return _CENTRING_WEIGHT * scores[..., protected:].float().mean(-1).square().mean()


def boundary_loss(
    priorities: Tensor,
    target: Tensor,
    ideal: TopK,
    rule: LayerRule,
    protected: int,
    temperature: float,
    margin: float,
) -> Tensor:
    """At each full query, the token leaving the window should fall on the right side of the worst one held.

    `priorities` and `target` are `[b, H, S]`, and `ideal` is the target's own running top-k.
    """
    leaving = slice(rule.slots - rule.window, target.shape[-1] - rule.window)
    boundary = ideal.cutoffs[..., rule.slots - 1 : -1].long()
    contested = boundary >= protected
    boundary = boundary.clamp(min=0)
    lead = target[..., leaving] - target.gather(-1, boundary)
    keep = lead >= 0
    advantage = (priorities[..., leaving] - priorities.gather(-1, boundary)).float() / temperature
    losses = functional.softplus(torch.where(keep, -advantage, advantage))
    # Keeps and drops each get half of a head's weight, however rare either is.
    weights = torch.stack([keep, ~keep]) * contested * (1 + margin * lead.abs())
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1)
    return (weights * losses).sum(-1).mean()


def topk_recall(ends: Tensor, ideal_ends: Tensor, rule: LayerRule, protected: int) -> Tensor:
    """The share of the target's top-k that is held, over all full queries. Lifetimes are `[b, H, S]`."""
    contested_from = torch.arange(ends.shape[-1], device=ends.device) + rule.window
    contested_from = contested_from.maximum(rule.full_at(ends.device))
    wanted = (ideal_ends - contested_from).clamp(min=0)[..., protected:]
    held = (torch.minimum(ends, ideal_ends) - contested_from).clamp(min=0)[..., protected:]
    return held.sum() / wanted.sum().clamp(min=1)


def distillation_loss(
    teacher: Tensor, teacher_head: OutputHead, student: Tensor, student_head: OutputHead, top_k: int
) -> Tensor:
    """KL(teacher ‖ student) `[n]` over the teacher's `top_k` tokens and one bucket for the rest.

    `teacher` and `student` are hidden states `[n, C]`.
    """
    losses = []
    for teacher_part, student_part in zip(
        teacher.split(TOKENS_AT_ONCE), student.split(TOKENS_AT_ONCE), strict=True
    ):
        with torch.no_grad():
            expected, tokens = teacher_head.log_probs(teacher_part).topk(min(top_k, len(teacher_head.weight)))
        # Recomputed in the backward pass, or every chunk's logits would be held at once.
        actual = checkpoint(_log_probs_of, student_head, student_part, tokens, use_reentrant=False)
        losses.append(
            functional.kl_div(_with_rest(actual), _with_rest(expected), reduction="none", log_target=True)
        )
    return torch.cat(losses).sum(-1)


def _log_probs_of(head: OutputHead, hidden: Tensor, tokens: Tensor) -> Tensor:
    return head.log_probs(hidden).gather(-1, tokens)


def _with_rest(log_probs: Tensor) -> Tensor:
    # Below the floor, one minus a sum of fp32 probabilities is only rounding error.
    rest = (1 - log_probs.exp().sum(-1, keepdim=True)).clamp(min=1e-6)
    return torch.cat([log_probs, rest.log()], dim=-1)
