"""What a decoding step costs: by position, beside the dense cache, and by policy."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from kvpop.bench.floors import step_cost
from kvpop.bench.results import Cost, Figure, Ratio, RatioTarget, Result
from kvpop.bench.rivals import (
    NO_ATTENTION,
    SCORERS,
    Decoder,
    attached,
    decoder_without_attention,
    dense_decoder,
    dtype_ratios,
    full_decoder,
    in_both_dtypes,
    random_tokens,
)
from kvpop.bench.timing import interleaved
from kvpop.bench.workload import BATCH, Workload
from kvpop.errors import KvpopError
from kvpop.hf.configs import shape_of
from kvpop.hf.wrappers import twin_of

POSITIONS = (1_000, 8_000)
DENSE_POSITION = 4_096
THROUGHPUT_POSITION = 32_768
_WARM_UP_STEPS = 2
_ALL_SLOTS = "a slot for every token"
_LOWER_BOUND = f"{NO_ATTENTION} + one read"
# All rivals are held at once: with Qwen3-4B, three times 19 GB on a GPU.
_DENSE_ROWS = {"cpu": 1, "cuda": 4}


def by_position(model: PreTrainedModel, workload: Workload) -> Result:
    """Time a step, and size the cache, early and late in a text."""
    early, late = map(workload.length, POSITIONS)
    policies = ("mlp", "mlstm", "random")
    tokens = random_tokens(model, late)
    decoders = {}
    caches = {}
    with ExitStack() as stack:
        for policy in policies:
            twin = twin_of(model)
            cache = stack.enter_context(attached(twin, policy, workload))
            for position in (early, late):
                cache.prefill(tokens[:, cache.get_seq_length() : position])
                name = f"{policy} at {position:,}"
                cost = step_cost(model, 1, position, workload.budget)
                caches[name] = cache.fork()
                decoders[name] = Decoder(twin, caches[name].as_argument(), 1, cost)
        times = _time_steps(decoders, model, workload)
    sizes = {name: Figure(f"{name}, cache", "bytes", [cache.nbytes]) for name, cache in caches.items()}
    result = Result(f"A step at position {late:,} against {early:,}, batch 1")
    for policy in policies:
        first = f"{policy} at {early:,}"
        last = f"{policy} at {late:,}"
        result.ratios += [
            Ratio(f"{policy}, time", times[last], times[first], RatioTarget("at most", 1.1)),
            Ratio(f"{policy}, cache", sizes[last], sizes[first], RatioTarget("exactly", 1)),
        ]
    return result


def beside_dense(model: PreTrainedModel, workload: Workload) -> Result:
    """Time a step against transformers' cache, which is copied at each step.

    Ours with a slot for every token shows what eviction alone saves.
    """
    policies = ("mlp", "mlstm", SCORERS)
    position = workload.length(DENSE_POSITION)
    with ExitStack() as stack:
        decoders = {policy: full_decoder(stack, model, policy, workload, BATCH) for policy in policies}
        decoders["dense"] = dense_decoder(model, dense_start(workload, DENSE_POSITION), BATCH)
        decoders[_ALL_SLOTS] = full_decoder(
            stack, model, "streaming", replace(workload, slots=position), BATCH
        )
        times = _time_steps(decoders, model, workload)
    ratios = [Ratio.of(times["dense"], times[name], RatioTarget("at least", 3)) for name in policies]
    return Result(
        f"A step against transformers' dense cache, position {position:,}, batch {BATCH}",
        [*ratios, Ratio.of(times[_ALL_SLOTS], times[SCORERS])],
    )


def beside_backbone(model: PreTrainedModel, workload: Workload) -> Result:
    """Time a step against what no cache could save: the model's own layers, and one read of the cache."""
    policies = (SCORERS, "mlstm", "random")
    with ExitStack() as stack:
        decoders = {policy: full_decoder(stack, model, policy, workload, BATCH) for policy in policies}
        decoders[NO_ATTENTION] = decoder_without_attention(stack, model, BATCH)
        held = torch.ones(BATCH * _row_bytes(model, workload) // 4, device=model.device)

        def backbone_and_read() -> None:
            decoders[NO_ATTENTION]()
            held.sum()

        rivals: dict[str, Callable[[], None]] = {**decoders, _LOWER_BOUND: backbone_and_read}
        costs = {name: decoder.cost for name, decoder in decoders.items()} | {
            _LOWER_BOUND: decoders[SCORERS].cost
        }
        times = _time_calls(rivals, costs, model, workload)
    ratios = [
        Ratio.of(times[name], times[_LOWER_BOUND], RatioTarget("at most", 1.3) if name == SCORERS else None)
        for name in policies
    ]
    return Result(
        f"A step against the model without attention, full cache, batch {BATCH}",
        [*ratios, Ratio.of(times[NO_ATTENTION], times[_LOWER_BOUND])],
    )


def by_dtype(model: PreTrainedModel, workload: Workload) -> Result:
    with ExitStack() as stack:
        decoders = {}
        for name, cast in in_both_dtypes(model).items():
            decoders[name] = full_decoder(stack, cast, SCORERS, workload, BATCH)
            decoders[f"{name}, {NO_ATTENTION}"] = decoder_without_attention(stack, cast, BATCH)
        times = _time_steps(decoders, model, workload)
    return Result(f"A step in bfloat16 against float32, full cache, batch {BATCH}", dtype_ratios(times))


def by_bits(model: PreTrainedModel, workload: Workload) -> Result:
    """Time a step at each width of slot, in bfloat16, against whose slots the quantized ones save the least."""
    cast = in_both_dtypes(model)["bfloat16"]
    with ExitStack() as stack:
        decoders = {
            f"{bits} bits": full_decoder(stack, cast, SCORERS, workload, BATCH, bits) for bits in (16, 8, 4)
        }
        times = _time_steps(decoders, model, workload)
    return Result(
        f"A step with packed slots against as many plain ones, full cache, batch {BATCH}",
        [
            Ratio.of(times["4 bits"], times["16 bits"], RatioTarget("at most", 1)),
            Ratio.of(times["8 bits"], times["16 bits"]),
        ],
    )


def at_equal_memory(model: PreTrainedModel, workload: Workload) -> Result:
    """Time a token when each fixed cache gets as many rows as fit in the bytes of the dense one."""
    position = workload.length(THROUGHPUT_POSITION)
    dense_rows = _DENSE_ROWS[model.device.type]
    dense_bytes = dense_rows * shape_of(model.config).dense_bytes(position, model.dtype.itemsize)
    rows = max(1, dense_bytes // _row_bytes(model, workload))
    with ExitStack() as stack:
        decoders = {name: full_decoder(stack, model, name, workload, rows) for name in (SCORERS, "random")}
        decoders["dense"] = dense_decoder(model, dense_start(workload, THROUGHPUT_POSITION), dense_rows)
        times = _time_steps(decoders, model, workload)
    batch_sizes = {SCORERS: rows, "random": rows, "dense": dense_rows}
    times = {name: time.scaled(1 / batch_sizes[name]) for name, time in times.items()}
    return Result(
        f"Time a token at equal memory, position {position:,}: {rows} rows of {workload.budget.slots:,} slots "
        f"against {dense_rows} dense",
        [
            Ratio.of(times["dense"], times[SCORERS], RatioTarget("at least", 10, "cuda")),
            Ratio.of(times[SCORERS], times["random"], RatioTarget("at most", 1.05, "cuda")),
        ],
    )


def by_policy(model: PreTrainedModel, workload: Workload) -> Result:
    """Time each policy's step. The gates of `dms` are open, and it starts from as many tokens as the others hold."""
    targets = {"mlp": RatioTarget("at most", 1.1), "mlstm": RatioTarget("at most", 1.3)}
    rivals = (*targets, SCORERS, "random", "dms")
    with ExitStack() as stack:
        decoders = {
            name: full_decoder(stack, model, name, workload, BATCH) for name in ("streaming", *rivals)
        }
        times = _time_steps(decoders, model, workload)
    return Result(
        f"A step against streaming's, full cache, batch {BATCH}",
        [Ratio.of(times[name], times["streaming"], targets.get(name)) for name in rivals],
    )


def dense_start(workload: Workload, position: int) -> int:
    """Find where the dense cache must start to be at `position` at the median step, since it grows as it is timed.

    Cropping it would leave strided tensors, which can cost it more to extend.
    """
    position = workload.length(position)
    start = position - _WARM_UP_STEPS - workload.rounds * workload.steps // 2
    if start < 1:
        raise KvpopError(
            f"{workload.rounds} rounds of {workload.steps} steps do not fit around position {position}. "
            "Lower --rounds, --steps or --shrink."
        )
    return start


def steps_taken(workload: Workload) -> int:
    return _WARM_UP_STEPS + workload.rounds * workload.steps


def _row_bytes(model: PreTrainedModel, workload: Workload) -> int:
    with attached(twin_of(model), SCORERS, workload) as cache:
        cache.prefill(random_tokens(model, 1))
        return cache.nbytes


def _time_steps(
    decoders: Mapping[str, Decoder], model: PreTrainedModel, workload: Workload
) -> dict[str, Figure]:
    costs = {name: decoder.cost for name, decoder in decoders.items()}
    return _time_calls(decoders, costs, model, workload)


def _time_calls(
    rivals: Mapping[str, Callable[[], None]],
    costs: Mapping[str, Cost],
    model: PreTrainedModel,
    workload: Workload,
) -> dict[str, Figure]:
    return interleaved(
        rivals,
        model.device,
        rounds=workload.rounds,
        calls=workload.steps,
        warm_up=_WARM_UP_STEPS,
        costs=costs,
    )
