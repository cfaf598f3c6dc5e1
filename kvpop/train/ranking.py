"""Training a scorer that ranks tokens: by the attention that they go on to receive, and by the KL."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kvpop.data import Span, TrainingBatch
from kvpop.policy import LayerRule
from kvpop.scorers import Scorer
from kvpop.train.features import FeatureStore
from kvpop.train.losses import boundary_loss, centring_loss, listwise_loss, topk_recall
from kvpop.train.method import Measures, Method, mean_over_rows
from kvpop.train.models import Models, hidden_states
from kvpop.train.passes import FeaturePass, Features, SparsePass, positions_like
from kvpop.train.recipe import Recipe
from kvpop.train.schedule import Stage


class RankingMethod(Method):
    def __init__(self, recipe: Recipe, models: Models, scorer: Scorer) -> None:
        super().__init__(recipe, models, scorer)
        if not (recipe.soft_gates or recipe.score_weight):
            scorer.requires_grad_(False)
        folder = recipe.keep_features
        self.store = FeatureStore(Path(folder), models.identity, recipe, scorer) if folder else None

    def prepare(self, documents: Iterable[Tensor], steps: int) -> str:
        return self.store.plan(documents) if self.store else ""

    def losses(self, batch: TrainingBatch, step: int, stage: Stage) -> Measures:
        recipe = self.recipe
        if stage == "score" or not recipe.kl_weight:
            return {"score_loss": self._score_loss(batch, self._features(batch))}
        targets = stage == "joint" and recipe.score_weight > 0
        attend = self.sparse_pass(batch, soft=recipe.soft_gates, targets=targets)
        # A trained backbone can also go wrong before the first eviction.
        measures = {"kl": self.kl_loss(batch, attend, recipe.budget if recipe.backbone == "frozen" else 0)}
        if targets:
            measures["score_loss"] = self._score_loss(batch, attend.features)
        return measures

    def hard_pass(self, batch: TrainingBatch) -> SparsePass:
        return self.sparse_pass(batch, targets=True)

    def measures(self, batch: TrainingBatch, finished: SparsePass) -> Measures:
        return {"recall": self._recall(finished), "score_loss": self._score_loss(batch, finished.features)}

    def sparse_pass(self, batch: TrainingBatch, *, soft: bool = False, targets: bool = False) -> SparsePass:
        return SparsePass(batch.spans, self.budget, self.scorer, self.recipe, soft=soft, targets=targets)

    def _score_loss(self, batch: TrainingBatch, features: dict[tuple[int, int], Features]) -> Tensor:
        # Outside the backbone's layers, so that recomputing one cannot count its loss twice.
        layer_loss: Callable[..., Tensor] = self._layer_loss
        if self.recipe.activation_checkpointing:
            layer_loss = partial(checkpoint, self._layer_loss, use_reentrant=False)

        def mean_over_layers(index: int, span: Span) -> Tensor:
            protected = self.recipe.even_budget().protected(span.prompt_length)
            ranking = [rule for rule in self.rules if rule.is_scored]
            return torch.stack(
                [layer_loss(rule, features[index, rule.layer], protected) for rule in ranking]
            ).mean()

        return mean_over_rows(batch, self.recipe.budget, mean_over_layers)

    def _layer_loss(self, rule: LayerRule, features: Features, protected: int) -> Tensor:
        recipe = self.recipe
        scores = self.scorer.score_sequence(rule.layer, features.keys, features.values, features.hidden)
        if recipe.loss == "listwise":
            loss = listwise_loss(scores, features.by_age, rule, protected)
            return loss if recipe.lifetime == "linear" else loss + centring_loss(scores, protected)
        priorities = self.scorer.aged(scores, rule.layer, scores.new_full((1,), rule.slots))
        ideal = rule.top(features.target, positions_like(features.target), protected)
        return boundary_loss(
            priorities, features.target, ideal, rule, protected, recipe.loss_temperature, recipe.margin_weight
        )

    def _features(self, batch: TrainingBatch) -> dict[tuple[int, int], Features]:
        """Return the features by document and layer, with no gradient through the backbone."""
        if self.store is None:
            return self._computed_features(batch)
        features: dict[tuple[int, int], Features] = {}
        for index, span in enumerate(batch.spans):
            tokens = batch.input_ids[span.row, span.start : span.stop]
            layers = self.store.get(
                tokens, lambda alone: self._computed_features(TrainingBatch.of(alone)).values()
            )
            features |= {(index, layer): kept for layer, kept in enumerate(layers)}
        return features

    @torch.no_grad()
    def _computed_features(self, batch: TrainingBatch) -> dict[tuple[int, int], Features]:
        attend = (
            FeaturePass(batch.spans, self.rules, self.recipe)
            if self.recipe.lse == "dense"
            else self.sparse_pass(batch, targets=True)
        )
        hidden_states(self.models.student, batch, attend)
        return attend.features

    def _recall(self, attend: SparsePass) -> Tensor:
        recalls = []
        for (_, layer), features in attend.features.items():
            rule = attend.own_rules[0][layer]
            (protected,) = attend.protected
            if rule.is_scored and rule.fewest < features.target.shape[-1]:
                ideal = rule.top(features.target, positions_like(features.target), protected)
                recalls.append(topk_recall(attend.ends[0, layer], ideal.ends, rule, protected))
        return torch.stack(recalls).mean()
