"""`kvpop.plan`."""

import copy
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count, takewhile
from typing import Any, NamedTuple

import torch
from rich.filesize import decimal
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from kvpop.cache_config import CacheConfig, CommonSettings, resolve
from kvpop.data import Document, load_corpus
from kvpop.data.sources import named
from kvpop.errors import KvpopError
from kvpop.eval.search import FEWEST_DOCUMENTS, Candidate, Search
from kvpop.eval.settings import Precision
from kvpop.hf.configs import UnsupportedModelError, shape_of, trained_length
from kvpop.hf.source import ModelLike, ModelSource
from kvpop.kernels import FULL_PRECISION
from kvpop.keywords import typed
from kvpop.loading import baseline_name, open_policy, path_name
from kvpop.policy import parse_bytes
from kvpop.policy.budget import MOST_SLOTS
from kvpop.policy.user import UserEvictor
from kvpop.randomness import own_random_numbers
from kvpop.serving.support import refusal
from kvpop.train.memory import Footprint, estimate
from kvpop.train.recipe import Recipe
from kvpop.workflows.models import open_model, placement_for
from kvpop.workflows.shares import StateShares

# Of a GPU's memory. The rest is for activations, as vLLM leaves it.
_USABLE = 0.9
_BUDGETS = (256, 1024, 4096)
_LONGEST = 32_768
_MEASURED = 1024
# From one budget that is tried to the next.
_RISE = 2**0.25


@dataclass(frozen=True, kw_only=True)
class Question(CommonSettings):
    """Say whether a model can be trained and served, and how much memory a request takes.

    With text and --max_kl, find the least that is good enough.

    Args:
        policy: pretrained, a folder or Hub id of scorers, or a baseline. Without one, every head keeps as many tokens.
        length: Tokens in a request. By default the model's trained length, up to 32768; with --data, 1024.
        budget: The numbers of tokens for each attention head to list. By default 256, 1024 and 4096.
        bits: How finely keys and values are stored: the choices to list, and to search.
        gpu: The memory of one GPU.
        data: A sample of your text: files, folders or hf:NAME. Only documents of the full length count.
        max_kl: How far the next-token probabilities may be from the dense model's, over the last quarter of a
            document. Try 0.02.
        limit: How many documents to use, from the start.
        device: Where to measure: cpu, cuda or cuda:N.
        dtype: auto is bfloat16, except that a measurement on the CPU takes float32.
    """

    policy: str = ""
    length: int | None = None
    budget: Sequence[int] = ()
    bits: Sequence[int] = (16, 8, 4)
    gpu: int | str = "80GB"
    data: Sequence[str] = ()
    max_kl: float | None = None
    limit: int = 8
    device: str = "auto"
    dtype: Precision = "auto"

    def __post_init__(self) -> None:
        if (self.data or self.max_kl is not None) and not (
            self.policy and self.data and (self.max_kl or 0) > 0
        ):
            raise KvpopError("To find a size, give all three: a policy, data, and a max_kl above 0.")
        if self.length is not None and self.length < 2:
            raise KvpopError(f"length must be 2 tokens or more; got {self.length}.")


class Size(NamedTuple):
    budget: int | None
    """None for the dense cache."""
    bits: int
    nbytes: int
    """Of one request."""
    requests: int
    """That fit one GPU, beside the weights."""


@dataclass(frozen=True, repr=False)
class Plan:
    """What `kvpop.plan` returns. It prints as a table."""

    heading: str
    sizes: list[Size]
    """Each has a `budget`, `bits`, the `nbytes` of a request, and the `requests` that fit one GPU."""
    training_bytes: int
    """An estimate of what training takes on one GPU."""
    default: str = ""
    """A sentence on what the policy takes when it is given no size."""
    budget: int | None = None
    """Of the smallest cache that meets `max_kl`, if that was given."""
    bits: int | None = None
    """Of that cache."""
    nbytes: int | None = None
    """Of one request in it."""
    kl: float | None = None
    """What it gave on the sample."""
    line: str = ""
    """The Python that attaches it."""
    shrinkable: float = 0.0
    """The share of a dense request's bytes that can shrink, from 0 to 1. The rest is recurrent state and windows."""
    training_refusal: str | None = None
    """Why the model can be neither trained nor attached, or None. With a reason, there are no `sizes`."""
    serving_refusal: str | None = None
    """Why the model cannot be served, or None."""

    def to_json(self) -> str:
        """Return all of its fields as a JSON object, as `kvpop plan --json` prints them."""
        return json.dumps(asdict(self) | {"sizes": [size._asdict() for size in self.sizes]}, indent=2)

    def __repr__(self) -> str:
        if self.training_refusal:
            return f"{self.heading}\n{self.training_refusal}"
        rows = [("Budget", "Bits", "A request", "Requests a GPU")]
        rows += [
            (str(x.budget or "dense"), str(x.bits), decimal(x.nbytes), f"{x.requests:,}") for x in self.sizes
        ]
        lines = [self.heading, "", *("{:>6}  {:>4}  {:>10}  {:>14}".format(*row) for row in rows), ""]
        if self.default:
            lines.append(self.default)
        lines.append(
            f"Training scorers at this length takes an estimated {decimal(self.training_bytes)} on one GPU, "
            "with a frozen model in bf16 and activation_checkpointing."
        )
        if self.nbytes:
            found = f"The least memory that meets max_kl is {decimal(self.nbytes)} a request"
            lines += ["", f"{found}, with a KL of {self.kl:.2g} on your text:", "", f"    {self.line}"]
        return "\n".join(lines)


@own_random_numbers()
def plan(model: ModelLike, *, tokenizer: PreTrainedTokenizerBase | None = None, **settings: Any) -> Plan:
    """Say whether a model can be trained and served, and how much memory a request takes.

    With `policy`, `data` and `max_kl`, find the least that is good enough.

    Args:
        model: A Hub id, a folder or a loaded model. Its weights are loaded only to measure.
        tokenizer: By default the one stored under the model's name.
        settings: The flags of `kvpop plan`. `policy` may also be a `kvpop.Policy`, and `data` a `datasets.Dataset`
            or a list of records.
    """
    if settings.get("data") is not None:
        settings["data"] = named(settings["data"])
    (asked,) = typed(settings, [Question], unchecked=("policy", "data", "gpu"))
    source = ModelSource(model, tokenizer)
    try:
        source.check()
    except UnsupportedModelError as error:
        if asked.data:
            raise
        heading = f"{source.name or 'This model'} cannot be trained or served."
        return Plan(heading, [], 0, training_refusal=str(error), serving_refusal=str(error))
    planner = _Planner(source, asked)
    return planner.searched() if planner.asked.data else planner.listed()


class _Planner:
    def __init__(self, source: ModelSource, asked: Question) -> None:
        self.source = source
        self.asked = asked
        self.shape = shape_of(source.config)
        self.loaded = open_policy(asked.policy or baseline_name("streaming"), self.shape)
        if not self.loaded.policy.eviction.bounded:
            raise KvpopError("dms has no fixed size, so there is nothing to plan. Name another policy.")
        self.loaded.check_shape(self.shape)
        precision = "bfloat16" if asked.dtype == "auto" and not asked.data else asked.dtype
        self.placement = placement_for(source, [asked.device], precision)
        self.dtype = self.placement.dtype
        self.length = asked.length or min(
            trained_length(source.config), _MEASURED if asked.data else _LONGEST
        )
        self.dense = self.shape.dense_bytes(self.length, self.dtype.itemsize)
        self.widths = sorted(
            {bits for bits in asked.bits if self.loaded.policy.eviction.steady or bits == FULL_PRECISION}
            or asked.bits
        )

    def listed(self) -> Plan:
        asked = self.asked
        weights = self._weights()
        gpu = parse_bytes(asked.gpu, "gpu")
        room = max(0, int(gpu * _USABLE) - weights)
        sizes = [Size(None, 8 * self.dtype.itemsize, self.dense, room // self.dense)]
        unbounded = self._resolved(CacheConfig(budget=MOST_SLOTS)).plan.budget
        usual = [each for each in _BUDGETS if each > unbounded.sinks + unbounded.window]
        for slots in asked.budget or usual:
            for bits in reversed(self.widths):
                nbytes = self._resolved(CacheConfig(budget=slots, bits=bits)).nbytes
                sizes.append(Size(slots, bits, nbytes, room // nbytes))
        recipe = Recipe(self.source.name, activation_checkpointing=True)
        training = sum(estimate(Footprint(recipe, self.length, 2, 1, False), self.source.config))
        shares = StateShares.of(self.shape, self.length, self.dtype.itemsize)
        precision = str(self.dtype).removeprefix("torch.")
        unserved = refusal(self.source.config)
        heading = [
            f"{self.source.name or 'This model'} in {precision}, at {self.length:,} tokens: {shares}",
            f"It can be trained, but not served: {unserved}" if unserved else "It can be trained and served.",
            f"Its weights take {decimal(weights)} of a GPU's {decimal(gpu)}, and a tenth is left free.",
        ]
        return Plan(
            "\n".join(heading),
            sizes,
            training,
            self._default(),
            shrinkable=shares.fraction,
            serving_refusal=unserved,
        )

    def searched(self) -> Plan:
        asked = self.asked
        source = self.source
        listed = self.listed()
        source.check_repeatable()
        source.check_length(self.length)
        documents = list(
            load_corpus(
                asked.data, source.tokenizer, length=self.length, min_length=self.length, limit=asked.limit
            )
        )
        if len(documents) < FEWEST_DOCUMENTS:
            raise KvpopError(
                f"It takes {FEWEST_DOCUMENTS} documents of {self.length} tokens to judge how much they differ, and "
                f"there are {len(documents)}. Give more text, raise limit, or lower length."
            )
        unbounded = self._resolved(CacheConfig(budget=MOST_SLOTS)).plan.budget
        least = max(unbounded.protected(each.prompt_length) for each in documents) + unbounded.window + 1
        ladders = [list(self._ladder(least, bits, documents)) for bits in self.widths]
        model = source.loaded or open_model(source.name, asked.device, asked.dtype)
        search = Search(model, documents, max(1, self.length // 4))
        if (found := search.least(ladders, asked.max_kl or 0)) is None:
            raise KvpopError(
                f"No cache smaller than the dense one ({decimal(self.dense)}) keeps the KL below {asked.max_kl} at "
                f"{self.length} tokens. Raise max_kl, or train scorers on this kind of text."
            )
        nbytes = found.candidate.nbytes
        limits = found.candidate.plan.budget
        settings = {"budget": limits.slots, "bits": limits.bits} | found.candidate.plan.config.given()
        keywords = ", ".join(f"{name}={value!r}" for name, value in settings.items())
        line = f"with kvpop.attach(model, {self._policy_in_python()}, {keywords}) as cache:"
        return replace(listed, budget=limits.slots, bits=limits.bits, nbytes=nbytes, kl=found.kl, line=line)

    def _policy_in_python(self) -> str:
        policy = self.asked.policy
        if isinstance(policy, os.PathLike):
            return repr(path_name(policy))
        if not isinstance(policy, str):
            return "policy"
        names_scorer = "+" in policy and any(export.config.scorer.own for export in self.loaded.exports)
        names_code = names_scorer or isinstance(self.loaded.policy, UserEvictor)
        return f"kvpop.Imported({policy!r})" if names_code else repr(policy)

    def _resolved(self, config: CacheConfig) -> Candidate:
        plan = resolve(self.loaded, config.or_else(self.asked.common()), self.placement)
        return Candidate(plan.nbytes(self.placement), plan)

    def _default(self) -> str:
        """Say what the policy takes when it is given no size."""
        if self.loaded.policy.budget is None:
            return ""
        nbytes, plan = self._resolved(CacheConfig())
        return (
            f"Given no size, this policy takes {decimal(nbytes)} a request: a budget of {plan.budget.slots} at "
            f"{plan.budget.bits} bits."
        )

    def _ladder(self, least: int, bits: int, documents: Sequence[Document]) -> Iterator[Candidate]:
        """Up to the dense cache's bytes, or to a slot for every token."""
        budgets = takewhile(
            lambda slots: slots < _RISE * self.length, (round(least * _RISE**step) for step in count())
        )
        candidates = (self._candidate(slots, bits, documents) for slots in dict.fromkeys(budgets))
        return takewhile(lambda each: each.nbytes < self.dense, candidates)

    def _candidate(self, slots: int, bits: int, documents: Sequence[Document]) -> Candidate:
        """A whole prompt of the planned length would not fit, so it protects as many tokens as the sample's have."""
        config = CacheConfig(budget=slots, bits=bits)
        candidate = self._resolved(config)
        limits = candidate.plan.budget
        if limits.protect_prompt is not True:
            return candidate
        protected = max(limits.protected(each.prompt_length) for each in documents)
        return self._resolved(replace(config, protect_prompt=protected))

    def _weights(self) -> int:
        if self.source.loaded:
            return self.source.loaded.get_memory_footprint()
        with torch.device("meta"):
            return (
                AutoModelForCausalLM.from_config(copy.deepcopy(self.source.config)).num_parameters()
                * self.dtype.itemsize
            )
