"""`cache.prefill`: its time beside the dense model's, and how its memory and time grow with the prompt."""

from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import get_context

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from kvpop.bench.floors import forward_cost
from kvpop.bench.memory import peak_bytes
from kvpop.bench.results import Figure, Ratio, RatioTarget, Result
from kvpop.bench.rivals import (
    NO_ATTENTION,
    SCORERS,
    attached,
    budget_of,
    dense_twin,
    dtype_ratios,
    in_both_dtypes,
    random_tokens,
    without_attention,
)
from kvpop.bench.timing import interleaved
from kvpop.bench.workload import Workload
from kvpop.errors import KvpopError
from kvpop.hf.cache import default_chunk_size
from kvpop.hf.models import load_model
from kvpop.hf.wrappers import twin_of
from kvpop.kernels import FULL_PRECISION

LENGTH = 8_000
MEMORY_LENGTHS = (1_000, 3_000, 8_000)
TIME_LENGTHS = (10_000, 100_000)
_ROUNDED = f"{SCORERS}, 4 bits"
_TINY_MODEL = "tiny:llama"


def beside_dense(model: PreTrainedModel, workload: Workload) -> Result:
    rivals = {name: (model, name) for name in ("dense", SCORERS, _ROUNDED, NO_ATTENTION)}
    times = _time_prefills(rivals, workload)
    target = RatioTarget("at least", 2.5, "cpu")
    leads = [Ratio.of(times["dense"], times[name], target) for name in (SCORERS, _ROUNDED)]
    return Result(
        f"Prefill of {workload.length(LENGTH):,} tokens against transformers' dense one",
        [*leads, Ratio.of(times["dense"], times[NO_ATTENTION])],
    )


def by_dtype(model: PreTrainedModel, workload: Workload) -> Result:
    rivals: dict[str, tuple[PreTrainedModel, str]] = {}
    for name, cast in in_both_dtypes(model).items():
        rivals |= {name: (cast, SCORERS), f"{name}, {NO_ATTENTION}": (cast, NO_ATTENTION)}
    title = f"Prefill of {workload.length(LENGTH):,} tokens in bfloat16 against float32"
    return Result(title, dtype_ratios(_time_prefills(rivals, workload)))


def _time_prefills(rivals: dict[str, tuple[PreTrainedModel, str]], workload: Workload) -> dict[str, Figure]:
    """Time each rival, which is a model and the kind of cache that it reads the prompt with."""
    length = workload.length(LENGTH)
    calls = {}
    costs = {}
    with ExitStack() as stack:
        for name, (model, kind) in rivals.items():
            prefill = stack.enter_context(_prefill(model, kind, workload))
            calls[name] = partial(prefill, random_tokens(model, length))
            if kind not in (NO_ATTENTION, _ROUNDED):
                budget = None if kind == "dense" else budget_of(model, kind, workload)
                costs[name] = forward_cost(model, length, budget)
        return interleaved(calls, model.device, rounds=workload.repeats, calls=1, warm_up=0, costs=costs)


def memory_by_length(model: PreTrainedModel, workload: Workload) -> Result:
    lengths = [workload.length(length) for length in MEMORY_LENGTHS]

    def figure(name: str, length: int) -> Figure:
        peak = _peak(model, name, workload, length)
        return Figure(f"{name}, {length:,} tokens", "bytes", [peak], curve=(name, length))

    dense = [figure("dense", length) for length in lengths]
    ours = [figure("mlp", length) for length in lengths]
    # A GPU's chunk is far longer than the shortest prompt.
    growth = Ratio.of(ours[-1], ours[0], RatioTarget("at most", 1.3, "cpu"))
    return Result("Prefill's peak memory above the weights", [*map(Ratio.of, dense, ours), growth])


def time_by_length(model: PreTrainedModel, workload: Workload) -> Result:
    """Time two lengths on a tiny model, whose own arithmetic is too little to hide a cost that grows."""
    short, long = map(workload.length, TIME_LENGTHS)
    tiny = load_model(_TINY_MODEL, model.dtype, model.device)
    with _prefill(tiny, "mlp", workload) as prefill:
        rivals = {
            f"{length:,} tokens": partial(prefill, random_tokens(tiny, length)) for length in (short, long)
        }
        first, last = interleaved(rivals, tiny.device, rounds=workload.repeats, calls=1, warm_up=0).values()
    return Result(f"Prefill's time on {_TINY_MODEL}", [Ratio.of(last, first, RatioTarget("at most", 12))])


@contextmanager
def _prefill(model: PreTrainedModel, name: str, workload: Workload) -> Iterator[Callable[[Tensor], None]]:
    """Yield a function that reads a prompt and then forgets it. Lazy imports and compilation are over by then."""
    budget = workload.budget
    warm_up = random_tokens(model, budget.slots + budget.window + 1)
    if name == "dense":
        read = torch.no_grad()(partial(dense_twin(model), use_cache=True, logits_to_keep=1))
        read(warm_up)
        yield read
        return
    if name == NO_ATTENTION:
        with without_attention(model) as forward:

            @torch.no_grad()
            def in_chunks(tokens: Tensor) -> None:
                for chunk in tokens.split(default_chunk_size(model), 1):
                    forward(chunk, logits_to_keep=1)

            in_chunks(warm_up)
            yield in_chunks
        return
    policy, bits = (SCORERS, 4) if name == _ROUNDED else (name, FULL_PRECISION)
    with attached(twin_of(model), policy, workload, bits) as cache:

        def prefill(tokens: Tensor, chunk_size: int | None = None) -> None:
            cache.prefill(tokens, chunk_size=chunk_size)
            cache.reset()

        prefill(warm_up, budget.slots)
        yield prefill


def _peak(model: PreTrainedModel, name: str, workload: Workload, length: int) -> int:
    if model.device.type == "cuda":
        return _peak_here(model, name, workload, length)
    # A heap that other work has shaped would change the resident set.
    source = (model.config.name_or_path, model.dtype, torch.get_num_threads())
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        try:
            return pool.submit(_peak_of_own_copy, *source, name, workload, length).result()
        except BrokenProcessPool as error:
            raise KvpopError(
                "The process that measures prefill's memory died. It needs room for a second copy of the weights."
            ) from error


def _peak_of_own_copy(
    source: str, dtype: torch.dtype, threads: int, name: str, workload: Workload, length: int
) -> int:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    model = load_model(source, dtype)
    for weight in model.parameters():
        # Weights that are mapped from a file become resident only once they are read.
        weight.detach().sum()
    return _peak_here(model, name, workload, length)


def _peak_here(model: PreTrainedModel, name: str, workload: Workload, length: int) -> int:
    with _prefill(model, name, workload) as prefill:
        return peak_bytes(partial(prefill, random_tokens(model, length)), model.device)
