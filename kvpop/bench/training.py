"""What a step of the score loss costs, beside one pass of the backbone."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from transformers import PreTrainedModel

from kvpop.bench.floors import forward_cost, pairs
from kvpop.bench.results import Ratio, RatioTarget, Result
from kvpop.bench.rivals import dense_twin, random_tokens
from kvpop.bench.timing import interleaved
from kvpop.bench.workload import Workload
from kvpop.data import TrainingBatch
from kvpop.hf.configs import shape_of
from kvpop.train.distiller import Distiller
from kvpop.train.recipe import Recipe

LENGTH = 4_096
_DENSE = "dense forward"


def beside_forward(model: PreTrainedModel, workload: Workload) -> Result:
    """Time a training step against a dense pass. Both leave out the output head."""
    length = workload.length(LENGTH)
    shape = shape_of(model.config)
    tokens = random_tokens(model, length)
    decoder = dense_twin(model).get_decoder()
    rivals: dict[str, Callable[[], object]] = {
        _DENSE: torch.no_grad()(partial(decoder, tokens, use_cache=False))
    }
    costs = {_DENSE: forward_cost(model, length)}
    target_operations = (
        2 * shape.layers * shape.query_heads * shape.head_dim * pairs(length - workload.budget.window)
    )
    for lse in ("dense", "sparse"):
        forward = forward_cost(model, length, workload.budget if lse == "sparse" else None)
        rivals[f"step, {lse} LSE"] = _step(model, workload, TrainingBatch.of(tokens[0]), lse)
        costs[f"step, {lse} LSE"] = forward._replace(operations=forward.operations + target_operations)
    times = interleaved(rivals, model.device, rounds=workload.repeats, calls=1, warm_up=1, costs=costs)
    dense = times.pop(_DENSE)
    return Result(
        f"A training step with kl_weight 0 and no kept features, {length:,} tokens",
        [Ratio.of(time, dense, RatioTarget("at most", 1.4, "cpu")) for time in times.values()],
    )


def _step(
    model: PreTrainedModel, workload: Workload, batch: TrainingBatch, lse: Literal["dense", "sparse"]
) -> Callable[[], None]:
    budget = workload.budget
    device = model.device
    recipe = Recipe(model.config.name_or_path, budget.slots, window=budget.window, kl_weight=0, lse=lse)
    distiller = Distiller(recipe, model.dtype, model).to(device)
    optimizer = torch.optim.AdamW(distiller.scorer.parameters(), recipe.scorer_lr)

    def step() -> None:
        distiller(batch, stage="score")["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
