"""Training the `dms` baseline: noisy gates on every token, and no top-k."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kvpop.data import Span, TrainingBatch
from kvpop.kernels import Gates, random_streams, uniform_draws
from kvpop.policy import Budget, LayerRule
from kvpop.scorers import Scorer
from kvpop.train.method import Measures, Method, mean_over_rows
from kvpop.train.passes import UNGATED, DensePass, LayerDocument
from kvpop.train.schedule import Stage

_TEMPERATURE = 0.1


class GatedPass(DensePass):
    """Attends through gates, and notes in `evicted` each (document, layer)'s share of closed ones.

    With a `step`, gates are soft and noisy. Without one it is the hard pass, which equals decoding.
    """

    def __init__(
        self, batch: TrainingBatch, rules: list[LayerRule], scorer: Scorer, budget: Budget, step: int | None
    ) -> None:
        super().__init__(batch.spans, rules)
        self.batch = batch
        self.scorer = scorer
        self.budget = budget
        self.step = step
        self.evicted: dict[tuple[int, int], Tensor] = {}

    def _attend(self, document: LayerDocument) -> Tensor:
        rule = document.rule
        positions = document.positions
        if not rule.is_scored:
            return super()._attend(document)
        protected = self.budget.protected(self.spans[document.number].prompt_length)
        priorities = self.scorer.score_sequence(rule.layer, *document.scorer_inputs)
        key = document.number, rule.layer
        if self.step is None:
            ends = rule.gated(priorities, positions, protected)
            self.evicted[key] = (ends < rule.unevicted(positions)).float().mean()
            return self._attend_under(document, ends)[0]
        logits = ((priorities + self._noise(document, self.step)) / _TEMPERATURE).float()
        logits = logits.masked_fill(positions < protected, UNGATED)
        closed = (-logits[..., : -rule.window]).sigmoid().sum(-1).mean() / logits.shape[-1]
        self.evicted.setdefault(key, closed)
        gates = Gates(logits, torch.zeros_like(logits), rule.window)
        return self._attend_under(document, rule.unevicted(positions), gates)[0]

    def _noise(self, document: LayerDocument, step: int) -> Tensor:
        """Draw logistic noise from the step and the tokens alone: resuming, recomputing and the rank change nothing."""
        span = self.spans[document.number]
        heads = document.keys.shape[1]
        tokens = self.batch.input_ids[span.row, span.start : span.stop]
        streams = random_streams(step, document.rule.layer, heads).to(tokens.device)
        return uniform_draws(streams[:, None], tokens.sum(), document.positions).logit()


class GatedMethod(Method):
    """Trains on the KL, and a penalty for evicting less than the budget asks for."""

    _ramp_steps = 0.0

    def prepare(self, documents: Iterable[Tensor], steps: int) -> str:
        self._ramp_steps = self.recipe.dms_ramp * steps
        return ""

    def wanted(self, length: int, step: int) -> float:
        """Return the share of a document to evict. As in the paper, length over tokens kept rises evenly from 1."""
        progress = min(1.0, step / self._ramp_steps) if self._ramp_steps else 1.0
        return 1 - 1 / (1 + progress * (length / self.recipe.budget - 1))

    def losses(self, batch: TrainingBatch, step: int, stage: Stage) -> Measures:
        attend = GatedPass(batch, self.rules, self.scorer, self.budget, step)
        kl = self.kl_loss(batch, attend, 0)

        def evicted(index: int, _: Span) -> Tensor:
            return torch.stack([share for key, share in attend.evicted.items() if key[0] == index]).mean()

        def shortfall(index: int, span: Span) -> Tensor:
            return (self.wanted(span.stop - span.start, step) - evicted(index, span)).relu()

        shares = {"score_loss": shortfall, "evicted": evicted}
        return {"kl": kl, **{name: mean_over_rows(batch, 0, share) for name, share in shares.items()}}

    def hard_pass(self, batch: TrainingBatch) -> GatedPass:
        return GatedPass(batch, self.rules, self.scorer, self.budget, None)

    def measures(self, batch: TrainingBatch, finished: GatedPass) -> Measures:
        return {"evicted": torch.stack(list(finished.evicted.values())).mean()}
