"""The networks of a training run, and the losses and measures of one batch."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from kvpop.data import Batch, Span
from kvpop.errors import KvpopError
from kvpop.eval.divergence import divergence
from kvpop.export.shipped import Shipped
from kvpop.hf.head import Head
from kvpop.hf.routing import Attend
from kvpop.loading import load_policy
from kvpop.policy import Allocation, LayerRule
from kvpop.scorers import build_scorer
from kvpop.train.backbone import Models, hidden_states
from kvpop.train.damage import DamagePass, sampled_log_likelihood
from kvpop.train.dms import GatedPass
from kvpop.train.features import FeatureStore
from kvpop.train.losses import boundary_loss, distillation_loss, listwise_loss, topk_recall
from kvpop.train.passes import DensePass, FeaturePass, Features, SparsePass, positions_like
from kvpop.train.recipe import Recipe
from kvpop.train.schedule import Stage

Measures = dict[str, Tensor]
# A stage's losses, the hard pass, or the damage at some budgets.
Job = Stage | Literal["validate"] | list[int]


class Distiller(nn.Module):
    """A backbone and its scorers. `dtype` is that of the frozen weights."""

    def __init__(
        self, recipe: Recipe, dtype: torch.dtype = torch.float32, student: PreTrainedModel | None = None
    ) -> None:
        super().__init__()
        self.recipe = recipe
        self.models = Models(recipe, dtype, student)
        self.backbone = self.models.description
        shape = self.backbone.shape
        # With even budgets. The hard pass and the gates follow `budget`, which calibration changes.
        self.budget, self.rules = recipe.limits(), recipe.limits().rules(shape)
        if not any(rule.ranks for rule in self.rules):
            raise KvpopError(
                f"No layer of {recipe.name} looks back further than model.budget ({recipe.budget}), "
                "so nothing would ever be evicted. Lower the budget."
            )
        self.scorer = build_scorer(recipe.scorer_config(), shape)
        if recipe.ranks_tokens and not (recipe.soft_gates or recipe.score_weight):
            self.scorer.requires_grad_(False)
        folder = recipe.keep_features
        self.store = FeatureStore(Path(folder), self.models.student, recipe, self.scorer) if folder else None

    def start_from(self, name: str) -> None:
        loaded = load_policy(name, Shipped(self.backbone.shape))
        if loaded.export is None:
            raise KvpopError(f"model.init_from must name an export, and {name!r} is a baseline.")
        if loaded.export.weights:
            raise KvpopError(
                f"model.init_from takes scorers alone, and {name} also holds backbone weights. "
                "To train that run further, resume its checkpoint with a higher trainer.max_steps."
            )
        loaded.check_backbone(self.backbone, allow_other_weights=False)
        if loaded.export.config.scorer != self.scorer.config:
            raise KvpopError(
                f"model.init_from holds {loaded.export.config.scorer}, and this run asks for {self.scorer.config}. "
                "Give it the same scorer settings."
            )
        self.scorer.load_state_dict(loaded.export.scorer.state_dict())

    def allocate(self, allocation: Allocation | None) -> None:
        self.budget = replace(self.budget, allocation=allocation)

    def forward(self, batch: Batch, step: int = 0, job: Job = "joint") -> Measures:
        """Every job comes through here, since this is where FSDP gathers the weights."""
        if job == "validate":
            return self._validate(batch)
        if not isinstance(job, str):
            return {"damage": self._damage(batch, job)}
        recipe = self.recipe
        measures = (
            self._gated_losses(batch, step) if recipe.scorer == "dms" else self._ranked_losses(batch, job)
        )
        weights = {"kl": recipe.kl_weight, "score_loss": recipe.score_weight}
        loss = torch.stack([weights[name] * measures[name] for name in weights if name in measures]).sum()
        # DDP wants a gradient for every weight, and the listwise loss has none for the decay.
        loss = loss + sum(
            0 * weight.sum() for name, weight in self.scorer.named_parameters() if "decay" in name
        )
        return {"loss": loss, **{name: value.detach() for name, value in measures.items()}}

    def sparse_pass(self, batch: Batch, *, soft: bool = False, targets: bool = False) -> SparsePass:
        return SparsePass(batch.spans, self.budget, self.scorer, self.recipe, soft=soft, targets=targets)

    def gated_pass(self, batch: Batch, step: int | None = None) -> GatedPass:
        return GatedPass(batch, self.rules, self.scorer, self.recipe.limits(), step)

    def _ranked_losses(self, batch: Batch, stage: Stage) -> Measures:
        recipe = self.recipe
        if stage == "score" or not recipe.kl_weight:
            return {"score_loss": self._score_loss(batch, self._features(batch))}
        targets = stage == "joint" and recipe.ranks_tokens and recipe.score_weight > 0
        attend = self.sparse_pass(batch, soft=recipe.soft_gates, targets=targets)
        # A trained backbone can also go wrong before the first eviction.
        measures = {"kl": self._kl_loss(batch, attend, recipe.budget if recipe.backbone == "frozen" else 0)}
        if targets:
            measures["score_loss"] = self._score_loss(batch, attend.features)
        return measures

    @torch.enable_grad()
    def _damage(self, batch: Batch, rungs: list[int]) -> Tensor:
        """Of a batch of one document: `[layers, H, rungs, lengths]`."""
        attend = DamagePass(batch, self.rules, self.scorer, self.recipe.limits(), rungs)
        hidden = hidden_states(self.models.student, batch, attend)[0, self.recipe.budget :]
        likelihood = sampled_log_likelihood(hidden, Head.of(self.models.student), int(batch.input_ids.sum()))
        return torch.autograd.grad(likelihood, attend.probe)[0]

    def _gated_losses(self, batch: Batch, step: int) -> Measures:
        attend = self.gated_pass(batch, step)
        kl = self._kl_loss(batch, attend, 0)

        def evicted(index: int, _: Span) -> Tensor:
            return torch.stack([share for key, share in attend.evicted.items() if key[0] == index]).mean()

        def shortfall(index: int, span: Span) -> Tensor:
            return (1 - self.recipe.budget / (span.stop - span.start) - evicted(index, span)).relu()

        shares = {"score_loss": shortfall, "evicted": evicted}
        return {"kl": kl, **{name: _mean_over_rows(batch, 0, share) for name, share in shares.items()}}

    def _teach(self, batch: Batch) -> tuple[Tensor, Head]:
        with self.models.teacher() as teacher:
            return hidden_states(teacher, batch, DensePass(batch.spans, self.rules)), Head.of(teacher)

    def _kl_loss(self, batch: Batch, attend: Attend, skip: int) -> Tensor:
        teacher, teacher_head = self._teach(batch)
        student, head = hidden_states(self.models.student, batch, attend), Head.of(self.models.student)

        def mean_kl(_: int, span: Span) -> Tensor:
            tokens = span.row, slice(span.start + skip, span.stop)
            return distillation_loss(
                teacher[tokens], teacher_head, student[tokens], head, self.recipe.kl_top_k
            ).mean()

        return _mean_over_rows(batch, skip, mean_kl)

    def _score_loss(self, batch: Batch, features: dict[tuple[int, int], Features]) -> Tensor:
        # Outside the backbone's layers, so that recomputing one cannot count its loss twice.
        layer_loss: Callable[..., Tensor] = self._layer_loss
        if self.recipe.activation_checkpointing:
            layer_loss = partial(checkpoint, self._layer_loss, use_reentrant=False)

        def mean_over_layers(index: int, span: Span) -> Tensor:
            protected = self.recipe.limits().protected(span.prompt_length)
            ranking = [rule for rule in self.rules if rule.ranks]
            return torch.stack(
                [layer_loss(rule, features[index, rule.layer], protected) for rule in ranking]
            ).mean()

        return _mean_over_rows(batch, self.recipe.budget, mean_over_layers)

    def _layer_loss(self, rule: LayerRule, features: Features, protected: int) -> Tensor:
        recipe = self.recipe
        scores = self.scorer.score_sequence(rule.layer, features.keys, features.values, features.hidden)
        if recipe.loss == "listwise":
            return listwise_loss(scores, features.by_age, rule, protected)
        priorities = self.scorer.aged(scores, rule.layer, scores.new_full((1,), rule.slots))
        ideal = rule.top(features.target, positions_like(features.target), protected)
        return boundary_loss(
            priorities, features.target, ideal, rule, protected, recipe.loss_temperature, recipe.margin_weight
        )

    def _features(self, batch: Batch) -> dict[tuple[int, int], Features]:
        """By document and layer, with no gradient through the backbone."""
        if self.store is None:
            return self._computed_features(batch)
        features: dict[tuple[int, int], Features] = {}
        for index, span in enumerate(batch.spans):
            tokens = batch.input_ids[span.row, span.start : span.stop]
            layers = self.store.get(tokens, lambda alone: self._computed_features(Batch.of(alone)).values())
            features |= {(index, layer): kept for layer, kept in enumerate(layers)}
        return features

    @torch.no_grad()
    def _computed_features(self, batch: Batch) -> dict[tuple[int, int], Features]:
        attend = (
            FeaturePass(batch.spans, self.rules, self.recipe)
            if self.recipe.lse == "dense"
            else self.sparse_pass(batch, targets=True)
        )
        hidden_states(self.models.student, batch, attend)
        return attend.features

    @torch.no_grad()
    def _validate(self, batch: Batch) -> Measures:
        """The hard pass on a batch of one document."""
        teacher, teacher_head = self._teach(batch)
        recipe, model = self.recipe, self.models.student
        gated = recipe.scorer == "dms"
        attend = self.gated_pass(batch) if gated else self.sparse_pass(batch, targets=recipe.ranks_tokens)
        student, start = hidden_states(model, batch, attend), recipe.budget
        kl, top1 = divergence(teacher[0, start:], teacher_head, student[0, start:], Head.of(model))
        measures = {"kl": kl.mean(), "top1": top1.mean()}
        if isinstance(attend, GatedPass):
            measures["evicted"] = torch.stack(list(attend.evicted.values())).mean()
        elif attend.targets:
            measures |= {
                "recall": self._recall(attend),
                "score_loss": self._score_loss(batch, attend.features),
            }
        return measures

    def _recall(self, attend: SparsePass) -> Tensor:
        recalls = []
        for (_, layer), features in attend.features.items():
            rule, (protected,) = attend.own_rules[0][layer], attend.protected
            if rule.ranks and rule.fewest < features.target.shape[-1]:
                ideal = rule.top(features.target, positions_like(features.target), protected)
                recalls.append(topk_recall(attend.ends[0, layer], ideal.ends, rule, protected))
        return torch.stack(recalls).mean()


def _mean_over_rows(batch: Batch, skip: int, document_loss: Callable[[int, Span], Tensor]) -> Tensor:
    """Rows count equally, so that the split of a batch over ranks changes nothing; within a row, tokens do."""
    row_tokens: Counter[int] = Counter()
    for span in batch.spans:
        row_tokens[span.row] += span.stop - span.start - skip
    shares = [
        (span.stop - span.start - skip) / row_tokens[span.row] / len(row_tokens) for span in batch.spans
    ]
    return torch.stack(
        [shares[index] * document_loss(index, span) for index, span in enumerate(batch.spans)]
    ).sum()
