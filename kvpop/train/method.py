"""What the ways of training share, and the simplest of them."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvpop.data import Span, TrainingBatch
from kvpop.hf.divergence import divergence
from kvpop.hf.head import OutputHead
from kvpop.hf.routing import Attend
from kvpop.policy import Allocation
from kvpop.scorers import Scorer
from kvpop.train.losses import distillation_loss
from kvpop.train.models import Models, hidden_states
from kvpop.train.passes import DensePass, SparsePass
from kvpop.train.recipe import Recipe
from kvpop.train.schedule import Stage

Measures = dict[str, Tensor]


class Method:
    """Computes the losses and measures of one batch."""

    def __init__(self, recipe: Recipe, models: Models, scorer: Scorer) -> None:
        self.recipe = recipe
        self.models = models
        self.scorer = scorer
        # The rules keep even budgets. The hard pass and the gates follow `budget`, once its slots are shared out.
        self.budget = recipe.even_budget()
        self.rules = self.budget.rules(scorer.shape)

    def losses(self, batch: TrainingBatch, step: int, stage: Stage) -> Measures:
        """Return `kl`, `score_loss` or both, and anything else worth logging."""
        raise NotImplementedError

    def hard_pass(self, batch: TrainingBatch) -> Any:
        """Return an `Attend` that equals decoding."""
        raise NotImplementedError

    def measures(self, batch: TrainingBatch, finished: Any) -> Measures:
        """Return what else a `finished` hard pass tells."""
        return {}

    def prepare(self, documents: Iterable[Tensor], steps: int) -> str:
        """Get ready for so many `steps` on these documents' tokens. Returns anything that the user should know."""
        return ""

    def allocate(self, allocation: Allocation | None) -> None:
        self.budget = replace(self.budget, allocation=allocation)

    @torch.no_grad()
    def validate(self, batch: TrainingBatch) -> Measures:
        """Measure the hard pass on a batch of one document."""
        teacher, teacher_head = self.teach(batch)
        model = self.models.student
        attend = self.hard_pass(batch)
        student = hidden_states(model, batch, attend)
        start = self.recipe.budget
        kl, top1 = divergence(teacher[0, start:], teacher_head, student[0, start:], OutputHead.of(model))
        return {"kl": kl.mean(), "top1": top1.mean(), **self.measures(batch, attend)}

    def teach(self, batch: TrainingBatch) -> tuple[Tensor, OutputHead]:
        with self.models.teacher() as teacher:
            return hidden_states(teacher, batch, DensePass(batch.spans, self.rules)), OutputHead.of(teacher)

    def kl_loss(self, batch: TrainingBatch, attend: Attend, skip: int) -> Tensor:
        teacher, teacher_head = self.teach(batch)
        student = hidden_states(self.models.student, batch, attend)
        head = OutputHead.of(self.models.student)

        def mean_kl(_: int, span: Span) -> Tensor:
            tokens = span.row, slice(span.start + skip, span.stop)
            return distillation_loss(
                teacher[tokens], teacher_head, student[tokens], head, self.recipe.kl_top_k
            ).mean()

        return mean_over_rows(batch, skip, mean_kl)


class StreamingMethod(Method):
    """StreamingLLM+: the model learns to do with the sinks and the newest tokens."""

    def losses(self, batch: TrainingBatch, step: int, stage: Stage) -> Measures:
        return {"kl": self.kl_loss(batch, self.hard_pass(batch), 0)}

    def hard_pass(self, batch: TrainingBatch) -> SparsePass:
        return SparsePass(batch.spans, self.budget, self.scorer, self.recipe, soft=False, targets=False)


def mean_over_rows(batch: TrainingBatch, skip: int, document_loss: Callable[[int, Span], Tensor]) -> Tensor:
    """Average a loss over documents.

    Rows count equally, so that the split of a batch over ranks changes nothing. Within a row, tokens do.
    """
    row_tokens: Counter[int] = Counter()
    for span in batch.spans:
        row_tokens[span.row] += span.stop - span.start - skip
    shares = [
        (span.stop - span.start - skip) / row_tokens[span.row] / len(row_tokens) for span in batch.spans
    ]
    return torch.stack(
        [shares[index] * document_loss(index, span) for index, span in enumerate(batch.spans)]
    ).sum()
