"""What eviction in each KV head alone would cost, at several budgets, from one backward pass.

Changing a head's output by `d` costs a KL of about `E[(g . d)^2] / 2`, where `g` is the gradient there of the
log-likelihood of tokens that the model itself draws (the Fisher information).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kvpop.data import TrainingBatch
from kvpop.hf.head import TOKENS_AT_ONCE, OutputHead
from kvpop.kernels import Attention
from kvpop.policy import Budget, LayerRule
from kvpop.scorers import Scorer
from kvpop.train.passes import DensePass, LayerDocument

# Rarer tokens have large gradients and would make the estimate noisy.
_LIKELIEST = 64


def budget_grid(budget: Budget, length: int) -> list[int]:
    """Return the budgets to measure at: the least that a head can have, doubling until nothing is evicted."""
    grid = [budget.least()]
    while 2 * grid[-1] < length:
        grid.append(2 * grid[-1])
    return grid


def judged_length(slots: int, length: int) -> int:
    """Return how much of a document of `length` goes with one budget of the grid."""
    return min(2 * slots, length)


class DamagePass(DensePass):
    """Attends densely over one document. The gradient that reaches `probe` is the damage.

    That is `[layers, H, budgets, lengths]`: the mean over the queries from the mean budget on, had the document ended
    at the `judged_length` of each budget in the grid. A head that a layer lacks has 0.
    """

    def __init__(
        self, batch: TrainingBatch, rules: list[LayerRule], scorer: Scorer, budget: Budget, grid: list[int]
    ) -> None:
        super().__init__(batch.spans, rules)
        self.scorer = scorer
        self.budget = budget
        self.grid = grid
        self._lent_scores: dict[tuple[int, int], Tensor] = {}
        size = (len(rules), scorer.shape.kv_heads, len(grid), len(grid))
        self.probe = torch.zeros(size, device=batch.input_ids.device, requires_grad=True)

    def _attend(self, document: LayerDocument) -> Tensor:
        with torch.no_grad():
            scores = self.scorer.score_sequence(document.rule.layer, *document.scorer_inputs)
        if document.rule.borrowers:
            self._lent_scores[document.key] = scores
        return self._probed(document, scores)

    def _borrow(self, document: LayerDocument) -> Tensor:
        """A borrower's damage adds to its lender's."""
        return self._probed(document, self._lent_scores[document.key])

    def _probed(self, document: LayerDocument, scores: Tensor) -> Tensor:
        measure = partial(self._damage, document.rule, document.attention, scores)
        probe = self.probe[document.rule.layer]
        output = super()._attend(document)
        return _DamageProbe.apply(measure, probe, output, document.query, document.keys, document.values)

    def _damage(
        self,
        rule: LayerRule,
        attention: Attention,
        scores: Tensor,
        gradient: Tensor,
        dense: Tensor,
        *vectors: Tensor,
    ) -> Tensor:
        """Return one layer's damage, `[H, budgets, lengths]`."""
        query, keys, values = vectors
        document = LayerDocument(0, rule, query, keys, values, scores, attention)
        damage = torch.zeros_like(self.probe[0])
        counts = [max(1, judged_length(slots, keys.shape[2]) - self.budget.slots) for slots in self.grid]
        for index, slots in enumerate(self.grid):
            if rule.is_scored and slots < keys.shape[2]:
                priorities = self.scorer.aged(
                    scores, rule.layer, self.budget.decay_spans(torch.tensor([slots]))
                )
                top = replace(rule, slots=slots).top(priorities, document.positions, self.budget.protected(0))
                change = (gradient.float() * (document.attend(top.ends)[0].float() - dense.float())).sum(-1)
                by_head = change[0, :, self.budget.slots :].unflatten(0, (keys.shape[1], -1)).sum(1)
                costs = by_head.square() / 2
                # Long documents do more harm for each token as it is, and must not also count for having more.
                damage[: len(costs), index] = torch.stack([costs[:, :count].mean(-1) for count in counts], -1)
        return damage


class _DamageProbe(torch.autograd.Function):
    """Passes `output` through. Saving tensors this way lets activation checkpointing recompute them."""

    @staticmethod
    def forward(
        ctx: Any, measure: Callable[..., Tensor], probe: Tensor, output: Tensor, *vectors: Tensor
    ) -> Tensor:
        ctx.measure = measure
        ctx.save_for_backward(output, *vectors)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.measure(gradient, *ctx.saved_tensors), gradient, None, None, None


def sampled_log_likelihood(hidden: Tensor, head: OutputHead, seed: int) -> Tensor:
    """Draw one token at each of the hidden states `[n, C]`, and sum their log-likelihoods."""
    draws = torch.rand(len(hidden), 1, generator=torch.Generator().manual_seed(seed)).to(hidden.device)

    def of_part(part: Tensor, draw: Tensor) -> Tensor:
        likeliest = head.log_probs(part).topk(min(_LIKELIEST, len(head.weight))).values.log_softmax(-1)
        drawn = (likeliest.detach().exp().cumsum(-1)[:, :-1] < draw).sum(-1, keepdim=True)
        return likeliest.gather(-1, drawn).sum()

    parts = zip(hidden.split(TOKENS_AT_ONCE), draws.split(TOKENS_AT_ONCE), strict=True)
    return torch.stack([checkpoint(of_part, *part, use_reentrant=False) for part in parts]).sum()
