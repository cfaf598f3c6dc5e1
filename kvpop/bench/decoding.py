"""What a decoding step costs: by position, beside the dense cache, and by policy."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack

from transformers import PreTrainedModel

from kvpop.bench.results import Figure, Ratio, Result, Target
from kvpop.bench.rivals import Decoder, attached, dense_decoder, random_tokens, twin_of
from kvpop.bench.timing import interleaved
from kvpop.bench.workload import BATCH, Workload
from kvpop.errors import KvpopError

POSITIONS = (1_000, 8_000)
DENSE_POSITION = 4_096
_WARM_UP_STEPS = 2


def by_position(model: PreTrainedModel, workload: Workload) -> Result:
    early, late = map(workload.length, POSITIONS)
    policies = ("mlp", "mlstm", "random")
    tokens = random_tokens(model, late)
    decoders, caches = {}, {}
    with ExitStack() as blocks:
        for policy in policies:
            twin = twin_of(model)
            cache = blocks.enter_context(attached(twin, policy, workload.budget))
            for position in (early, late):
                cache.prefill(tokens[:, cache.get_seq_length() : position])
                name = f"{policy} at {position:,}"
                caches[name] = copy.deepcopy(cache)
                decoders[name] = Decoder(twin, caches[name].as_argument(), 1)
        times = _time_steps(decoders, model, workload)
    sizes = {name: Figure(f"{name}, cache", "bytes", [cache.nbytes]) for name, cache in caches.items()}
    result = Result(f"A step at position {late:,} against {early:,}, batch 1")
    for policy in policies:
        first, last = f"{policy} at {early:,}", f"{policy} at {late:,}"
        result.ratios += [
            Ratio(f"{policy}, time", times[last], times[first], Target("at most", 1.1)),
            Ratio(f"{policy}, cache", sizes[last], sizes[first], Target("exactly", 1)),
        ]
    return result


def beside_dense(model: PreTrainedModel, workload: Workload) -> Result:
    position, policies = workload.length(DENSE_POSITION), ("mlp", "mlstm")
    with ExitStack() as blocks:
        decoders = {policy: _batch_decoder(blocks, model, policy, workload, position) for policy in policies}
        decoders["dense"] = dense_decoder(model, dense_start(workload), BATCH)
        times = _time_steps(decoders, model, workload)
    return Result(
        f"A step against transformers' dense cache, position {position:,}, batch {BATCH}",
        [Ratio(f"dense / {name}", times["dense"], times[name], Target("at least", 3)) for name in policies],
    )


def dense_start(workload: Workload) -> int:
    """The dense cache grows as it is timed, so it starts early enough to be on its mark at the median step.

    Cropping it would leave strided tensors, which can cost it more to extend.
    """
    position = workload.length(DENSE_POSITION)
    start = position - _WARM_UP_STEPS - workload.rounds * workload.steps // 2
    if start < 1:
        raise KvpopError(
            f"{workload.rounds} rounds of {workload.steps} steps do not fit around position {position}. "
            "Lower --rounds, --steps or --shrink."
        )
    return start


def by_policy(model: PreTrainedModel, workload: Workload) -> Result:
    targets = {"mlp": Target("at most", 1.1), "mlstm": Target("at most", 1.3), "random": None}
    with ExitStack() as blocks:
        decoders = {
            policy: _batch_decoder(blocks, model, policy, workload, workload.budget.slots)
            for policy in ("streaming", *targets)
        }
        times = _time_steps(decoders, model, workload)
    return Result(
        f"A step against streaming's, full cache, batch {BATCH}",
        [Ratio(f"{name} / streaming", times[name], times["streaming"], targets[name]) for name in targets],
    )


def steps_taken(workload: Workload) -> int:
    return _WARM_UP_STEPS + workload.rounds * workload.steps


def _batch_decoder(
    blocks: ExitStack, model: PreTrainedModel, policy: str, workload: Workload, position: int
) -> Decoder:
    twin = twin_of(model)
    cache = blocks.enter_context(attached(twin, policy, workload.budget))
    cache.prefill(random_tokens(model, position))
    cache.batch_repeat_interleave(BATCH)
    return Decoder(twin, cache.as_argument(), BATCH)


def _time_steps(
    decoders: Mapping[str, Decoder], model: PreTrainedModel, workload: Workload
) -> dict[str, Figure]:
    return interleaved(
        decoders, model.device, rounds=workload.rounds, calls=workload.steps, warm_up=_WARM_UP_STEPS
    )
