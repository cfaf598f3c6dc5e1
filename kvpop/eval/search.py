"""The smallest cache whose KL stays under a limit."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from scipy import stats
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from kvpop.cache_config import CachePlan
from kvpop.data import Document
from kvpop.eval.kl import TeacherForcing
from kvpop.hf.attach import attach_plan
from kvpop.randomness import seed_generators

FEWEST_DOCUMENTS = 4
_CONFIDENCE = 0.95


class Candidate(NamedTuple):
    nbytes: int
    plan: CachePlan


class Found(NamedTuple):
    candidate: Candidate
    kl: float


class Search:
    """The KL is the mean over each document's `last` positions. A plan must protect a count of tokens, if any."""

    def __init__(self, model: PreTrainedModel, documents: Sequence[Document], last: int) -> None:
        self._model = model
        self._last = last
        self._texts = [TeacherForcing(model, each.tokens.tolist()) for each in documents]

    def least(self, ladders: Sequence[Sequence[Candidate]], max_kl: float) -> Found | None:
        """Each ladder rises in bytes, and the KL is taken to fall along it."""
        best: Found | None = None
        measured: dict[Candidate, list[float]] = {}
        with tqdm(desc="Trying sizes", unit=" sizes") as progress:

            def passes(candidate: Candidate) -> bool:
                if candidate not in measured:
                    measured[candidate] = self._divergences(candidate.plan)
                    progress.update()
                return upper_bound(measured[candidate]) <= max_kl

            for ladder in ladders:
                smaller = [each for each in ladder if best is None or each.nbytes < best.candidate.nbytes]
                if smaller and passes(smaller[-1]):
                    first = smaller[bisect_left(smaller, True, hi=len(smaller) - 1, key=passes)]
                    best = Found(first, fmean(measured[first]))
        return best

    def _divergences(self, plan: CachePlan) -> list[float]:
        found = []
        for text in self._texts:
            seed_generators(plan.seed)
            with attach_plan(self._model, plan) as cache:
                found.append(text.compare(cache, text.input_ids.shape[1] - self._last)[0])
        return found


def upper_bound(scores: Sequence[float]) -> float:
    """What the mean of as many other documents of this kind stays below, 19 times in 20."""
    count = len(scores)
    return fmean(scores) + stats.t.ppf(_CONFIDENCE, count - 1) * stdev(scores) * math.sqrt(2 / count)
