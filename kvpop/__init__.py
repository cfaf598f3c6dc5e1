"""Train a small scorer for a language model once, then generate inside a fixed KV cache."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvpop.errors import KvpopError

if TYPE_CHECKING:
    from kvpop.hf.attach import attach
    from kvpop.hf.cache import FixedCache
    from kvpop.loading import Imported
    from kvpop.policy import Policy, Tokens
    from kvpop.scorers import LayerScorer
    from kvpop.train.datamodule import TextData
    from kvpop.train.module import ScorerTraining
    from kvpop.workflows.evaluate import evaluate
    from kvpop.workflows.fit import fit
    from kvpop.workflows.plan import plan

__version__ = "0.1.0"
__all__ = [
    "FixedCache",
    "Imported",
    "KvpopError",
    "LayerScorer",
    "Policy",
    "ScorerTraining",
    "TextData",
    "Tokens",
    "attach",
    "evaluate",
    "fit",
    "plan",
]

# Loaded on first use: the kernels and `kvpop --help` should not wait for transformers, nor `attach` for Lightning.
_HOMES = {
    "attach": "kvpop.hf.attach",
    "FixedCache": "kvpop.hf.cache",
    "Imported": "kvpop.loading",
    "Policy": "kvpop.policy",
    "Tokens": "kvpop.policy",
    "LayerScorer": "kvpop.scorers",
    "ScorerTraining": "kvpop.train.module",
    "TextData": "kvpop.train.datamodule",
    "evaluate": "kvpop.workflows.evaluate",
    "fit": "kvpop.workflows.fit",
    "plan": "kvpop.workflows.plan",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvpop' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
