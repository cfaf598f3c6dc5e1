"""The networks of a training run."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvpop.data import TrainingBatch
from kvpop.errors import KvpopError
from kvpop.hf.head import OutputHead
from kvpop.loading import load_policy
from kvpop.scorers import build_scorer
from kvpop.train.damage import DamagePass, sampled_log_likelihood
from kvpop.train.dms import GatedMethod
from kvpop.train.method import Measures, Method, StreamingMethod
from kvpop.train.models import Models, hidden_states
from kvpop.train.ranking import RankingMethod
from kvpop.train.recipe import Recipe
from kvpop.train.schedule import Stage

_METHODS: dict[str, type[Method]] = {"dms": GatedMethod, "streaming": StreamingMethod}


class Distiller(nn.Module):
    """Holds a model and its scorers. `dtype` is that of the frozen weights, unless a `student` brings its own."""

    def __init__(
        self, recipe: Recipe, dtype: torch.dtype = torch.float32, student: PreTrainedModel | None = None
    ) -> None:
        super().__init__()
        self.recipe = recipe
        self.models = Models(recipe, dtype, student)
        self.identity = self.models.identity
        self.scorer = build_scorer(recipe.scorer_config(), self.identity.shape)
        self.method = _METHODS.get(recipe.scorer, RankingMethod)(recipe, self.models, self.scorer)
        if not any(rule.is_scored for rule in self.method.rules):
            raise KvpopError(
                f"No layer of {recipe.name} looks back further than model.budget ({recipe.budget}), "
                "so nothing would ever be evicted. Lower the budget."
            )

    def start_from(self, name: str) -> None:
        """Take the scorers' first weights from an export."""
        loaded = load_policy(name, self.identity.shape)
        if loaded.export is None:
            raise KvpopError(f"model.init_from must name an export, and {name!r} is a baseline.")
        if loaded.export.weights:
            raise KvpopError(
                f"model.init_from takes scorers alone, and {name} also holds backbone weights. "
                "To train that run further, resume its checkpoint with a higher trainer.max_steps."
            )
        loaded.check_model(self.identity, allow_other_weights=False)
        if loaded.export.config.scorer != self.scorer.config:
            raise KvpopError(
                f"model.init_from holds {loaded.export.config.scorer}, and this run asks for {self.scorer.config}. "
                "Give it the same scorer settings."
            )
        self.scorer.load_state_dict(loaded.export.scorer.state_dict())

    def forward(self, batch: TrainingBatch, step: int = 0, stage: Stage = "joint") -> Measures:
        """Return the `loss` of a training step, and its terms."""
        measures = self.method.losses(batch, step, stage)
        weights = {"kl": self.recipe.kl_weight, "score_loss": self.recipe.score_weight}
        loss = torch.stack([weights[name] * measures[name] for name in weights if name in measures]).sum()
        # DDP wants a gradient for every weight. The listwise loss has none for the decay, or a layer that never ranks.
        loss = loss + sum(0 * weight.sum() for weight in self.scorer.parameters())
        return {"loss": loss, **{name: value.detach() for name, value in measures.items()}}

    def validate(self, batch: TrainingBatch) -> Measures:
        """Measure the hard pass, on a batch of one document."""
        return self.method.validate(batch)

    @torch.enable_grad()
    def damage(self, batch: TrainingBatch, grid: list[int]) -> Tensor:
        """Return what eviction would cost a batch of one document, `[layers, H, budgets, lengths]`."""
        attend = DamagePass(batch, self.method.rules, self.scorer, self.recipe.even_budget(), grid)
        hidden = hidden_states(self.models.student, batch, attend)[0, self.recipe.budget :]
        likelihood = sampled_log_likelihood(
            hidden, OutputHead.of(self.models.student), int(batch.input_ids.sum())
        )
        return torch.autograd.grad(likelihood, attend.probe)[0]
