"""What the host issues for a step on a GPU. It is counted on the CPU, so it needs no card."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedModel

from kvpop.bench.results import Figure, Ratio, RatioTarget, Result
from kvpop.bench.rivals import dense_twin, random_tokens
from kvpop.bench.samples import requests_of
from kvpop.bench.workload import Workload
from kvpop.cache import Batch, Pool, build_engine, page_spec
from kvpop.hf import shapes
from kvpop.hf.attach import attach
from kvpop.hf.configs import shape_of
from kvpop.kernels import Attention, Rope
from kvpop.kernels.launching import dry_run
from kvpop.loading import load_policy
from kvpop.policy import Budget, ModelShape
from kvpop.randomness import own_random_numbers
from kvpop.scorers import ScorerKind, ScorerPolicy, build_scorer
from kvpop.train.recipe import Recipe

DECODING = [1] * 16
PROMPTS = {"one size": [20], "three sizes": [3, 20, 100], "eight sizes": [2, 3, 5, 9, 20, 70, 100, 300]}
MOST_LAUNCHES: dict[ScorerKind, int] = {"mlp": 700, "mlstm": 1500}
MOST_BESIDE_DENSE = 1.4
_BUDGET = Budget(128, bits=4)
_CPU = torch.device("cpu")
_ALLOCATIONS = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view")
_READS_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class Issued:
    launches: int = 0
    """Triton's kernels, and torch's operators that compute. Such an operator may start several kernels."""
    operations: int = 0
    """Those, with views and allocations."""
    syncs: int = 0
    """The times that the host reads a value, and so waits for the device."""


def counts(model: PreTrainedModel, workload: Workload) -> Result:
    narrow = narrow_model()
    shape = shape_of(narrow.config)
    layers = _figure("layers", shape.layers)
    ratios = []
    for kind, most in MOST_LAUNCHES.items():
        steps = {name: server_step(shape, kind, DECODING + sizes) for name, sizes in PROMPTS.items()}
        launches = {name: _figure(f"{kind}, launches, {name}", step.launches) for name, step in steps.items()}
        decoding = _figure(f"{kind}, launches, no prompt", server_step(shape, kind, DECODING).launches)
        syncs = _figure(f"{kind}, syncs", max(step.syncs for step in steps.values()))
        ratios += [
            Ratio.of(decoding, layers),
            Ratio.of(launches["three sizes"], layers, RatioTarget("at most", most / shape.layers)),
            Ratio.of(launches["eight sizes"], launches["one size"], RatioTarget("exactly", 1)),
            Ratio.of(syncs, layers, RatioTarget("exactly", 0)),
        ]
    ours, dense = attached_and_dense(narrow, PROMPTS["three sizes"])
    for name in ("launches", "operations"):
        above = _figure(f"attach, {name}", getattr(ours, name))
        below = _figure(f"dense, {name}", getattr(dense, name))
        ratios.append(Ratio.of(above, below, RatioTarget("at most", MOST_BESIDE_DENSE)))
    title = f"What a GPU's host issues for {len(DECODING)} decoding requests and some prompts, at 4 bits"
    return Result(f"{title} and {shape.layers} layers of {shape.kv_heads} KV heads", ratios)


def _figure(name: str, count: int) -> Figure:
    return Figure(name, "count", [count])


def narrow_model() -> PreTrainedModel:
    """Build Qwen3-4B's layers and heads with short vectors, on which no count depends."""
    config = shapes.random_config(f"{shapes.PREFIX}qwen3-4b")
    config.update({"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16})
    with own_random_numbers():
        return shapes.random_model(config, torch.float32, _CPU).eval()


def server_step(shape: ModelShape, kind: ScorerKind, lengths: Sequence[int]) -> Issued:
    """Count kvpop's part of one step of a server, whose requests have so many new tokens."""
    policy = _policy(shape, kind)
    policy.bind(shape, _BUDGET, 0, _CPU)
    rules = _BUDGET.rules(shape)
    pool = Pool.blank(page_spec(policy, _BUDGET, rules, shape, torch.float32), len(lengths), _CPU)
    attention = Attention(1.0, rope=Rope(torch.zeros(shape.head_dim // 2), 32768))
    engine = build_engine(pool, policy, rules, [attention] * shape.layers)
    seen = [2 * _BUDGET.slots] * len(lengths)
    requests = requests_of(list(range(len(lengths))), list(lengths), seen, _BUDGET.sinks, _CPU)
    heads = (shape.query_heads, shape.kv_heads, shape.kv_heads)
    query, keys, values = torch.zeros(sum(lengths), sum(heads), shape.head_dim).split(heads, 1)
    hidden = torch.zeros(sum(lengths), shape.hidden_size)
    out = torch.zeros(query.shape)

    def step() -> None:
        batch = Batch.of(requests, lengths)
        for layer in range(shape.layers):
            engine.attend(layer, query, keys, values, hidden, batch, out)

    return _issued_by(step)


def attached_and_dense(model: PreTrainedModel, lengths: Sequence[int]) -> tuple[Issued, Issued]:
    """Count the whole model's call on padded prompts of these `lengths`, with the default scorer and without."""
    width = max(lengths)
    mask = torch.arange(width) >= width - torch.tensor(lengths)[:, None]
    inputs = {"input_ids": random_tokens(model, width).expand(len(lengths), -1), "attention_mask": mask}
    dense = dense_twin(model)
    policy = load_policy(_policy(shape_of(model.config), "mlp"))
    with attach(model, policy, _BUDGET.slots, bits=_BUDGET.bits) as cache:
        ours = _issued_by(lambda: model(**inputs, **cache.as_argument()))
    return ours, _issued_by(lambda: dense(**inputs, use_cache=True))


def _policy(shape: ModelShape, kind: ScorerKind) -> ScorerPolicy:
    with own_random_numbers():
        return ScorerPolicy(
            build_scorer(Recipe("", _BUDGET.slots, scorer=kind).scorer_config(), shape), _BUDGET
        )


@torch.no_grad()
def _issued_by(work: Callable[[], object]) -> Issued:
    """Count the second call, since the first makes what is made only once."""
    with dry_run():
        work()
    with _counting() as issued:
        work()
    return issued


@contextmanager
def _counting() -> Iterator[Issued]:
    issued = Issued()
    with dry_run() as kernels, _Lists(issued), _Operators(issued):
        yield issued
    issued.launches += kernels.total()
    issued.operations += kernels.total()


class _Operators(TorchDispatchMode):
    def __init__(self, issued: Issued) -> None:
        super().__init__()
        self.issued = issued

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        self.issued.operations += 1
        self.issued.launches += not (operator.is_view or name in _ALLOCATIONS)
        if name == "index":
            self.issued.syncs += any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            self.issued.syncs += not _READS_BACK.isdisjoint(operator.tags)
        return operator(*args, **(kwargs or {}))


class _Lists(TorchFunctionMode):
    """Sees what is no operator on a CPU: a tensor that becomes a list, and a list that is used as an index."""

    def __init__(self, issued: Issued) -> None:
        super().__init__()
        self.issued = issued

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        indexes_by_list = function is Tensor.__getitem__ and isinstance(args[1], list)
        self.issued.syncs += indexes_by_list or function in (Tensor.tolist, Tensor.cpu)
        return function(*args, **(kwargs or {}))
