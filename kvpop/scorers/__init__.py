"""The small networks that kvpop trains, one for each KV head."""

from kvpop.policy import ModelShape
from kvpop.scorers.base import DecayUnit, Lifetime, Scorer, ScorerConfig, ScorerInputs, ScorerKind
from kvpop.scorers.dms import DmsScorer
from kvpop.scorers.mlp import HiddenScorer, MlpScorer
from kvpop.scorers.mlstm import MlstmScorer
from kvpop.scorers.own import LayerScorer, OwnScorer, import_scorer
from kvpop.scorers.policy import ScorerPolicy
from kvpop.scorers.streaming import StreamingScorer

__all__ = [
    "DecayUnit",
    "LayerScorer",
    "Lifetime",
    "Scorer",
    "ScorerConfig",
    "ScorerInputs",
    "ScorerKind",
    "ScorerPolicy",
    "build_scorer",
    "import_scorer",
]

_SCORERS: dict[str, type[Scorer]] = {
    "mlp": MlpScorer,
    "mlstm": MlstmScorer,
    "streaming": StreamingScorer,
    "dms": DmsScorer,
    "own": OwnScorer,
}


def build_scorer(config: ScorerConfig, shape: ModelShape) -> Scorer:
    if config.kind == "mlp" and config.hidden_state:
        return HiddenScorer(config, shape)
    return _SCORERS[config.kind](config, shape)
