"""The measurements by name, and what each needs of a run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from transformers import PreTrainedModel

from kvpop.bench import decoding, prefill
from kvpop.bench.memory import check_measurable
from kvpop.bench.results import Result
from kvpop.bench.workload import Workload
from kvpop.errors import KvpopError
from kvpop.hf.models import rope_limit


class Measurement(NamedTuple):
    run: Callable[[PreTrainedModel, Workload], Result]
    lengths: Sequence[int] = ()
    """Before shrinking. The budget must be below them all."""
    on_own_model: bool = False


MEASUREMENTS = {
    "position": Measurement(decoding.by_position, decoding.POSITIONS),
    "dense": Measurement(decoding.beside_dense, [decoding.DENSE_POSITION]),
    "policies": Measurement(decoding.by_policy),
    "prefill-memory": Measurement(prefill.memory_by_length, prefill.MEMORY_LENGTHS),
    "prefill-time": Measurement(prefill.time_by_length, prefill.TIME_LENGTHS, on_own_model=True),
}


def select(names: Sequence[str], workload: Workload) -> dict[str, Measurement]:
    """Refuses what can be known to fail before the model loads."""
    for name in names:
        if name not in MEASUREMENTS:
            raise KvpopError(f"There is no measurement {name!r}. Choose from: {', '.join(MEASUREMENTS)}.")
        for length in MEASUREMENTS[name].lengths:
            workload.check_evicts(workload.length(length))
    if "dense" in names:
        decoding.dense_start(workload)
    return {name: MEASUREMENTS[name] for name in names}


def check_model(model: PreTrainedModel, chosen: dict[str, Measurement], workload: Workload) -> None:
    if "prefill-memory" in chosen:
        check_measurable(model.device)
    limit = rope_limit(model.config)
    for name, measurement in chosen.items():
        longest = max(map(workload.length, measurement.lengths), default=workload.budget.slots)
        if (
            limit is not None
            and not measurement.on_own_model
            and longest + decoding.steps_taken(workload) > limit
        ):
            raise KvpopError(
                f"This model changes its RoPE frequencies after {limit} tokens, and {name!r} goes past that. "
                "Raise --shrink, or name other measurements with --only."
            )
