"""What trained scorers keep at a few sizes, in plain words."""

import shlex
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from rich.filesize import decimal
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from kvpop.cache_config import CacheConfig, CachePlan, resolve
from kvpop.errors import KvpopError
from kvpop.eval.answers import Bounds, answers_loss
from kvpop.eval.statistics import CLEAR_HELP, IntervalEstimate, share_kept
from kvpop.eval.tasks.lookups import load_lookups
from kvpop.hf.attach import attach_plan
from kvpop.hf.layers import placement_of

# The dense cache's bytes are divided by each of these.
SAVINGS = (32, 16, 8)
_GOOD = 0.95


class TriedSize(NamedTuple):
    saving: int
    memory: int
    kept: IntervalEstimate


class Verdict(NamedTuple):
    """What `kvpop.fit` found, when it chose its own settings. It prints as the text that the command ends with."""

    model: str
    scorers: Path
    length: int
    documents: int
    sizes: list[TriedSize]
    """From the smallest."""
    helps: bool
    """Whether the dense model could answer from the documents at all."""
    dtype: str
    """The model's, which decides the dense cache's bytes."""

    @property
    def memory(self) -> int:
        """The smallest size that kept enough, or else the largest that was tried."""
        good = (size for size in self.sizes if self.helps and size.kept.value >= _GOOD)
        return next(good, self.sizes[-1]).memory

    def __repr__(self) -> str:
        scorers = str(self.scorers)
        serve = shlex.join(["kvpop", "serve", self.model, "--policy", scorers, "--memory", str(self.memory)])
        return "\n".join(
            [
                f"The scorers are in {scorers}.",
                f"They were tried on {self.documents} documents of {self.length:,} tokens that they did not train on, "
                "with questions on single lines.",
                *(self._findings() if self.helps else ["Even the dense model could not answer those."]),
                "",
                f"    with kvpop.attach(model, {scorers!r}, memory={self.memory}) as cache:",
                f"    {serve}",
            ]
        )

    def _findings(self) -> list[str]:
        lines = ["Of the help that a whole document gives, a cache keeps:", ""]
        for size in self.sizes:
            kept = size.kept
            spread = "" if kept.low is None else f" (likely {kept.low:.0%} to {kept.high:.0%})"
            share = f"1/{size.saving} of the dense cache in {self.dtype}"
            lines.append(f"    {kept.value:4.0%}{spread} in {decimal(size.memory)}, {share}")
        if any(size.kept.value >= _GOOD for size in self.sizes):
            return [*lines, "", f"The smallest that keeps {_GOOD:.0%} is {decimal(self.memory)}. To use it:"]
        return [*lines, "", f"None keeps {_GOOD:.0%}, so give more memory if you can. To use the largest:"]


def sizes_to_try(model: PreTrainedModel, scorers: Path, length: int) -> dict[int, CachePlan]:
    """Return a plan for each saving. Only the part that can shrink is divided, and a size too small is left out."""
    placement = placement_of(model)
    itemsize = model.dtype.itemsize
    fixed = placement.shape.linear_bytes(itemsize)
    shrinkable = placement.shape.dense_bytes(length, itemsize) - fixed
    plans: dict[int, CachePlan] = {}
    for saving in (*SAVINGS, 4, 2, 1):
        if plans and saving not in SAVINGS:
            break
        with suppress(KvpopError):
            plans[saving] = resolve(scorers, CacheConfig(memory=fixed + shrinkable // saving), placement)
    return plans


def judge(model: PreTrainedModel, tokenizer: Any, scorers: Path, length: int, documents: int) -> Verdict:
    """Try the `scorers` on generated look-ups, as `kvpop eval --task lookup` does."""
    plans = sizes_to_try(model, scorers, length)
    cases = load_lookups(tokenizer, (), length, documents)
    helps = {}
    gains: dict[int, dict[str, float]] = {saving: {} for saving in plans}
    for case in tqdm(cases, "Trying the scorers", unit="document"):
        dense, blind = Bounds.of(model, case.tokens, case.questions)
        helps[case.id] = blind - dense
        for saving, plan in plans.items():
            with attach_plan(model, plan) as cache:
                gains[saving][case.id] = blind - answers_loss(model, cache, case.tokens, case.questions)
    sizes = [
        TriedSize(saving, plan.config.memory_bytes or 0, share_kept(gains[saving], helps))
        for saving, plan in plans.items()
    ]
    does_help = fmean(helps.values()) >= CLEAR_HELP
    dtype = str(model.dtype).removeprefix("torch.")
    return Verdict(model.config.name_or_path, scorers, length, documents, sizes, does_help, dtype)
