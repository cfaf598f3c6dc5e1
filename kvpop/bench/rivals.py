"""The caches that are measured, side by side on one set of weights."""

import copy
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from kvpop.hf.attach import attach
from kvpop.hf.cache import FixedCache, cache_argument
from kvpop.hf.models import shape_of
from kvpop.hf.policies import PolicyLike
from kvpop.policy import Budget
from kvpop.scorers import ScorerConfig, ScorerPolicy, build_scorer


def twin_of(model: PreTrainedModel) -> PreTrainedModel:
    """The same weights under a config and hooks of their own: a model takes only one `attach` at a time."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def random_tokens(model: PreTrainedModel, length: int) -> Tensor:
    vocabulary = model.config.get_text_config().vocab_size
    return torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(0)).to(model.device)


def attached(model: PreTrainedModel, name: str, budget: Budget) -> AbstractContextManager[FixedCache]:
    """`name` is a baseline or a kind of scorer. Scorers get random weights, which cost what trained ones do."""
    scorers = {"mlp": ScorerConfig("mlp"), "mlstm": ScorerConfig("mlstm", delay=budget.window - 1)}
    policy: PolicyLike = name
    if name in scorers:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            policy = ScorerPolicy(build_scorer(scorers[name], shape_of(model.config)), budget)
    return attach(model, policy, **budget.arguments())


class Decoder:
    """Each call is one step of greedy decoding."""

    def __init__(self, model: PreTrainedModel, argument: dict[str, Any], batch: int) -> None:
        self._model, self._cache_argument = model, argument
        self._tokens = random_tokens(model, batch).T

    @torch.no_grad()
    def __call__(self) -> None:
        output = self._model(input_ids=self._tokens, use_cache=True, logits_to_keep=1, **self._cache_argument)
        self._tokens = output.logits.argmax(-1)


@torch.no_grad()
def dense_decoder(model: PreTrainedModel, position: int, batch: int) -> Decoder:
    """transformers' own cache under SDPA, holding `position` tokens in each row."""
    twin = twin_of(model)
    twin.set_attn_implementation("sdpa")
    cache = DynamicCache(config=twin.config)
    argument = {cache_argument(twin): cache}
    twin(input_ids=random_tokens(twin, position), use_cache=True, logits_to_keep=1, **argument)
    cache.batch_repeat_interleave(batch)
    return Decoder(twin, argument, batch)
