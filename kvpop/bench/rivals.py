"""The caches that are measured, side by side on one set of weights."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from kvpop.bench.floors import step_cost
from kvpop.bench.results import Cost, Figure, Ratio, RatioTarget
from kvpop.bench.workload import Workload
from kvpop.hf.attach import attach
from kvpop.hf.cache import FixedCache, cache_argument
from kvpop.hf.configs import shape_of
from kvpop.hf.routing import routed, routing_arguments
from kvpop.hf.wrappers import twin_of
from kvpop.kernels import FULL_PRECISION
from kvpop.loading import LoadedPolicy, load_policy
from kvpop.policy import Allocation, Budget
from kvpop.scorers import ScorerKind, ScorerPolicy, build_scorer
from kvpop.train.recipe import Recipe

# The export under test, with its allocation.
SCORERS = "scorers"
NO_ATTENTION = "no attention"
_KINDS: dict[str, ScorerKind] = {"mlp": "mlp", "mlstm": "mlstm", "dms": "dms", SCORERS: "mlp"}


def dense_twin(model: PreTrainedModel) -> PreTrainedModel:
    twin = twin_of(model)
    twin.set_attn_implementation("sdpa")
    return twin


def in_both_dtypes(model: PreTrainedModel) -> dict[str, PreTrainedModel]:
    """Copy the model in fp32 and bf16. RoPE's frequencies stay in fp32, as when a model is loaded."""

    def cast(dtype: torch.dtype) -> PreTrainedModel:
        weights = {id(each): nn.Parameter(each.detach().to(dtype)) for each in model.parameters()}
        return copy.deepcopy(model, weights)

    return {"float32": cast(torch.float32), "bfloat16": cast(torch.bfloat16)}


def dtype_ratios(times: dict[str, Figure]) -> list[Ratio]:
    """Compare bf16 with fp32, and again without attention, which shows what the processor makes of bf16."""
    return [
        Ratio.of(times["bfloat16"], times["float32"], RatioTarget("at most", 1)),
        Ratio.of(times[f"bfloat16, {NO_ATTENTION}"], times[f"float32, {NO_ATTENTION}"]),
    ]


def random_tokens(model: PreTrainedModel, length: int) -> Tensor:
    vocabulary = model.config.get_text_config().vocab_size
    return torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(0)).to(model.device)


def policy_of(model: PreTrainedModel, name: str, workload: Workload) -> LoadedPolicy:
    """Load a baseline, `SCORERS`, or a kind of scorer with random weights, which cost what trained ones do."""
    if name == SCORERS and workload.scorers:
        return load_policy(workload.scorers, shape_of(model.config))
    if name not in _KINDS:
        return load_policy(name)
    shape = shape_of(model.config)
    budget = workload.budget
    config = Recipe("", budget.slots, window=budget.window, scorer=_KINDS[name]).scorer_config()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if name == SCORERS:
            shares = torch.randn(shape.layers, shape.kv_heads).exp().tolist()
            budget = replace(budget, allocation=Allocation.of(shares))
        return load_policy(ScorerPolicy(build_scorer(config, shape), budget))


def attached(
    model: PreTrainedModel, name: str, workload: Workload, bits: int = FULL_PRECISION
) -> AbstractContextManager[FixedCache]:
    policy = policy_of(model, name, workload)
    budget = workload.budget
    window = max(budget.window, policy.policy.delay + 1)
    return attach(
        model, policy, budget.slots, bits=bits, sinks=budget.sinks, window=window, protect_prompt=False
    )


def budget_of(model: PreTrainedModel, name: str, workload: Workload) -> Budget:
    return replace(workload.budget, allocation=policy_of(model, name, workload).policy.allocation)


def largest_head(cache: FixedCache) -> int:
    return max(cache.positions(layer).shape[-1] for layer in range(len(cache)))


class Decoder:
    """Takes one step of greedy decoding at each call."""

    def __init__(self, model: PreTrainedModel, arguments: dict[str, Any], batch: int, cost: Cost) -> None:
        self.forward = model
        self._arguments = {"use_cache": True, **arguments}
        self.cost = cost
        self._tokens = random_tokens(model, batch).T

    @torch.no_grad()
    def __call__(self) -> None:
        output = self.forward(input_ids=self._tokens, logits_to_keep=1, **self._arguments)
        self._tokens = output.logits.argmax(-1)


def full_decoder(
    stack: ExitStack,
    model: PreTrainedModel,
    name: str,
    workload: Workload,
    batch: int,
    bits: int = FULL_PRECISION,
) -> Decoder:
    """Make a decoder with every slot of every head filled. It stays attached until `stack` closes."""
    twin = twin_of(model)
    cache = stack.enter_context(attached(twin, name, workload, bits))
    position = largest_head(cache)
    cache.prefill(random_tokens(model, position))
    cache.batch_repeat_interleave(batch)
    budget = replace(budget_of(model, name, workload), bits=bits)
    return Decoder(twin, cache.as_argument(), batch, step_cost(model, batch, position, budget))


def dense_decoder(model: PreTrainedModel, position: int, batch: int) -> Decoder:
    """Make a decoder on transformers' own cache under SDPA, with `position` random tokens in each row."""
    twin = dense_twin(model)
    shape = shape_of(model.config)
    cache = DynamicCache(config=twin.config)
    vectors = torch.randn(
        2, 1, shape.kv_heads, position, shape.head_dim, device=model.device, dtype=model.dtype
    )
    for layer in range(shape.layers):
        cache.update(*vectors, layer)
    cache.batch_repeat_interleave(batch)
    return Decoder(twin, {cache_argument(twin): cache}, batch, step_cost(model, batch, position))


@contextmanager
def without_attention(model: PreTrainedModel) -> Iterator[Callable[..., Any]]:
    """Yield a forward pass whose attention returns its query, which leaves the work that no cache could save."""
    twin = twin_of(model)

    def forward(input_ids: Tensor, **options: Any) -> Any:
        routing = routing_arguments(lambda _, query, *__: query, torch.zeros_like(input_ids))
        return twin(input_ids=input_ids, **options | routing | {"use_cache": False})

    with routed(twin):
        yield forward


def decoder_without_attention(stack: ExitStack, model: PreTrainedModel, batch: int) -> Decoder:
    decoder = Decoder(model, {}, batch, step_cost(model, batch, 0))
    decoder.forward = stack.enter_context(without_attention(model))
    return decoder
