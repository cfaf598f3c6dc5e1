"""How the memory and the time of `cache.prefill` grow with the prompt."""

from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from multiprocessing import get_context

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from kvpop.bench.memory import peak_bytes
from kvpop.bench.results import Figure, Ratio, Result, Target
from kvpop.bench.rivals import attached, random_tokens
from kvpop.bench.timing import interleaved
from kvpop.bench.workload import Workload
from kvpop.errors import KvpopError
from kvpop.hf.cache import FixedCache
from kvpop.hf.models import load_model
from kvpop.policy import Budget

MEMORY_LENGTHS = (1_000, 8_000)
TIME_LENGTHS = (10_000, 100_000)
_POLICY = "mlp"
_TINY_MODEL = "tiny:llama"


def memory_by_length(model: PreTrainedModel, workload: Workload) -> Result:
    short, long = map(workload.length, MEMORY_LENGTHS)
    first, last = (_peak_in_fresh_process(model, workload.budget, length) for length in (short, long))
    return Result(
        f"Prefill's peak memory above the weights, {long:,} tokens against {short:,}",
        [Ratio(f"{_POLICY}, memory", last, first, Target("at most", 1.3))],
    )


def time_by_length(model: PreTrainedModel, workload: Workload) -> Result:
    """On a tiny model, whose own arithmetic is too little to hide a cost that grows."""
    short, long = map(workload.length, TIME_LENGTHS)
    tiny = load_model(_TINY_MODEL, model.dtype, model.device)
    with attached(tiny, _POLICY, workload.budget) as cache:
        _warm_up(tiny, cache, workload.budget)
        prefills = {
            f"{_POLICY}, {length:,} tokens": partial(_prefill_anew, cache, random_tokens(tiny, length))
            for length in (short, long)
        }
        first, last = interleaved(prefills, tiny.device, rounds=workload.repeats, calls=1, warm_up=0).values()
    return Result(
        f"Prefill's time on {_TINY_MODEL}, {long:,} tokens against {short:,}",
        [Ratio(f"{_POLICY}, time", last, first, Target("at most", 12))],
    )


def _prefill_anew(cache: FixedCache, tokens: Tensor) -> None:
    cache.reset()
    cache.prefill(tokens)


def _warm_up(model: PreTrainedModel, cache: FixedCache, budget: Budget) -> None:
    """Fill the cache and then evict, so that lazy imports and compilation are over."""
    cache.prefill(random_tokens(model, budget.slots + budget.window + 1), chunk_size=budget.slots)
    cache.reset()


def _peak_in_fresh_process(model: PreTrainedModel, budget: Budget, length: int) -> Figure:
    """A heap that other work has shaped would change the resident set."""
    source = (model.config.name_or_path, model.dtype, model.device)
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        try:
            peak = pool.submit(_peak, *source, torch.get_num_threads(), budget, length).result()
        except BrokenProcessPool as error:
            raise KvpopError(
                "The process that measures prefill's memory died. It needs room for a second copy of the weights."
            ) from error
    return Figure(f"{_POLICY}, {length:,} tokens", "bytes", [peak])


def _peak(
    name: str, dtype: torch.dtype, device: torch.device, threads: int, budget: Budget, length: int
) -> int:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    model = load_model(name, dtype, device)
    for weight in model.parameters():
        # Weights that are mapped from a file become resident only once they are read.
        weight.detach().sum()
    with attached(model, _POLICY, budget) as cache:
        _warm_up(model, cache, budget)
        return peak_bytes(partial(cache.prefill, random_tokens(model, length)), device)
