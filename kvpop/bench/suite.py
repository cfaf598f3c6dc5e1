"""The measurements by name, and what each needs of a run."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import NamedTuple

from transformers import PreTrainedModel

from kvpop.bench import (
    agents,
    attention,
    decoding,
    eviction,
    launches,
    paged,
    peer,
    prefill,
    serving,
    tiles,
    training,
)
from kvpop.bench.memory import check_measurable
from kvpop.bench.results import Result
from kvpop.bench.rivals import SCORERS, attached, largest_head
from kvpop.bench.workload import Workload
from kvpop.errors import KvpopError
from kvpop.hf.configs import rope_limit
from kvpop.hf.wrappers import twin_of
from kvpop.loading import load_policy
from kvpop.serving import check_vllm


class Measurement(NamedTuple):
    measure: Callable[[PreTrainedModel, Workload], Result]
    lengths: Sequence[int] = ()
    """The lengths that it measures, before shrinking. Its budget must be below them all."""
    budgets: int = 1
    """Its slots, as a multiple of the run's."""
    runs_the_model: bool = True

    def run(self, model: PreTrainedModel, workload: Workload) -> Result:
        return self.measure(model, workload.times(self.budgets))


def _kernel(measure: Callable[[PreTrainedModel, Workload], Result]) -> Measurement:
    return Measurement(measure, [attention.LENGTH], budgets=4, runs_the_model=False)


# Those with a target on a GPU come first, in case time runs out.
MEASUREMENTS = {
    "target": _kernel(attention.target_pass),
    "sparse": _kernel(attention.sparse_forward),
    "sparse-backward": _kernel(attention.sparse_backward),
    "prefill-kernel": Measurement(paged.prefill, [paged.LENGTH], budgets=4, runs_the_model=False),
    "decode-kernel": Measurement(paged.decode, [paged.LENGTH], budgets=4, runs_the_model=False),
    "throughput": Measurement(decoding.at_equal_memory, [decoding.THROUGHPUT_POSITION], budgets=4),
    "lifetimes": _kernel(eviction.lifetimes),
    "launches": Measurement(launches.counts, runs_the_model=False),
    "tiles": Measurement(tiles.counts, [tiles.LENGTH], budgets=4, runs_the_model=False),
    "training": Measurement(training.beside_forward, [training.LENGTH]),
    "prefill": Measurement(prefill.beside_dense, [prefill.LENGTH]),
    "dense": Measurement(decoding.beside_dense, [decoding.DENSE_POSITION]),
    "backbone": Measurement(decoding.beside_backbone),
    "bits": Measurement(decoding.by_bits),
    "step-dtype": Measurement(decoding.by_dtype),
    "prefill-dtype": Measurement(prefill.by_dtype, [prefill.LENGTH]),
    "policies": Measurement(decoding.by_policy),
    "position": Measurement(decoding.by_position, decoding.POSITIONS),
    "prefill-memory": Measurement(prefill.memory_by_length, prefill.MEMORY_LENGTHS),
    "prefill-time": Measurement(prefill.time_by_length, prefill.TIME_LENGTHS, runs_the_model=False),
    "kvpress": Measurement(peer.beside_kvpress, budgets=2),
    "serving": Measurement(serving.beside_stock, [serving.LENGTH]),
    "agents": Measurement(agents.beside_stock_and_fp8),
}
_IN_VLLM = {"serving", "agents"}
_NEED_TRITON = {"launches", "tiles"}


def select(names: Sequence[str], workload: Workload) -> dict[str, Measurement]:
    """Pick measurements, by default all that need nothing more, and refuse those that are bound to fail."""
    lacking = set() if find_spec("triton") else _NEED_TRITON
    if lacking & set(names):
        raise KvpopError(
            "Counting a GPU's work needs Triton, which is only for Linux. Leave out launches and tiles."
        )
    if not names:
        left_out = _IN_VLLM | lacking | (set() if workload.kvpress else {"kvpress"})
        names = [name for name in MEASUREMENTS if name not in left_out]
    for name in names:
        if name not in MEASUREMENTS:
            raise KvpopError(f"There is no measurement {name!r}. Choose from: {', '.join(MEASUREMENTS)}.")
        for length in MEASUREMENTS[name].lengths:
            workload.times(MEASUREMENTS[name].budgets).check_evicts(workload.length(length))
        if name in ("dense", "throughput"):
            decoding.dense_start(workload, *MEASUREMENTS[name].lengths)
    if "kvpress" in names:
        peer.check_peer(workload.kvpress)
    if _IN_VLLM & set(names):
        check_vllm()
    if workload.scorers and load_policy(workload.scorers).export is None:
        raise KvpopError(f"--scorers must name an export, and {workload.scorers!r} is a baseline.")
    return {name: MEASUREMENTS[name] for name in names}


def check_model(model: PreTrainedModel, chosen: dict[str, Measurement], workload: Workload) -> None:
    if "prefill-memory" in chosen:
        check_measurable(model.device)
    if "agents" in chosen:
        agents.check_model(model)
    with attached(twin_of(model), SCORERS, workload) as cache:
        largest = largest_head(cache)
    limit = rope_limit(model.config)
    if limit is None:
        return
    for name, measurement in chosen.items():
        longest = max([*map(workload.length, measurement.lengths), measurement.budgets * largest])
        last_position = longest + decoding.steps_taken(workload)
        if measurement.runs_the_model and last_position > limit:
            raise KvpopError(
                f"This model changes its RoPE frequencies after {limit} tokens, and {name!r} goes past that. "
                "Raise --shrink, or name other measurements with --only."
            )
