"""A training run's peak memory on each device.

The formula counts tensors, from Qwen3's layers, and is not fitted. The budget is not in it, since no attention matrix
is kept. It counts the paper's scorers, and so leaves out calibration and the hidden state as an input.
`train/measure_memory.py formula` holds it against small runs on a CPU.
"""

import copy
from typing import Any, NamedTuple

import psutil
import torch
from rich.filesize import decimal
from transformers import AutoModelForCausalLM, PretrainedConfig

from kvpop.errors import KvpopError
from kvpop.hf.configs import mlp_width, shape_of
from kvpop.hf.head import TOKENS_AT_ONCE
from kvpop.scorers import build_scorer
from kvpop.train.recipe import Recipe


class MemoryEstimate(NamedTuple):
    """The parts of a run's peak, in bytes."""

    state: int
    """Trained weights with their gradients and moments, and the frozen model."""
    gathered: int
    """Unsharded weights and gradients, or DDP's buckets."""
    kept: int
    """Activations of all layers."""
    working: int
    """The backward pass of one layer, or of the KL."""


class Footprint(NamedTuple):
    """What the formula reads from a config. One with no precision is taken to run on GPUs that have bf16."""

    recipe: Recipe
    tokens: int
    width: int
    """Bytes in an activation or a frozen weight."""
    ranks: int
    sharded: bool

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Footprint":
        recipe = Recipe(**config["model"])
        data = config["data"]
        trainer = config["trainer"]
        if recipe.backbone == "lora" or recipe.kl_weight == 0:
            raise KvpopError("The formula covers a frozen or full backbone with model.kl_weight above 0.")
        return cls(
            recipe,
            data["length"] * data.get("batch_size", 1),
            2 if trainer.get("precision") in ("bf16-mixed", None) else 4,
            int(trainer["devices"]) * trainer.get("num_nodes", 1),
            trainer.get("strategy") == "fsdp2",
        )


def check_trained_weights_fit(recipe: Recipe, config: PretrainedConfig) -> None:
    """Refuse scorers or an adapter that this machine could not hold, before they are made."""
    shape = shape_of(config)
    scorer = recipe.scorer_config()
    fix = "Lower model.scorer_width, model.memory_width or model.lora_rank."
    try:
        with torch.device("meta"):
            # A user's class has no width to set, and need not work without data.
            weights = 0 if scorer.own else _count(build_scorer(scorer, shape))
    except (RuntimeError, TypeError, OverflowError) as error:
        raise KvpopError(f"The scorers would have more weights than a tensor can hold. {fix}") from error
    if recipe.backbone == "lora":
        # At least one side of each of a layer's seven linear maps has the hidden size.
        weights += 7 * shape.layers * shape.hidden_size * recipe.lora_rank
    # Each has a gradient and two moments, all in fp32.
    needed = 16 * weights
    total = psutil.virtual_memory().total
    if needed > total:
        raise KvpopError(
            f"Training {weights:,} weights takes {decimal(needed)}, and this machine has {decimal(total)}. {fix}"
        )


def estimate(run: Footprint, config: PretrainedConfig) -> MemoryEstimate:
    model = config.get_text_config()
    return MemoryEstimate(*_weights(run, model), *_activations(run, model))


def _weights(run: Footprint, model: PretrainedConfig) -> tuple[int, int]:
    with torch.device("meta"):
        backbone = AutoModelForCausalLM.from_config(copy.deepcopy(model))
        scorer = _count(build_scorer(run.recipe.scorer_config(), shape_of(model)))
    layers = _count(backbone.get_decoder().layers)
    embeddings = _count(backbone) - layers
    layer = layers // model.num_hidden_layers
    full = run.recipe.backbone == "full"
    shards = run.ranks if run.sharded else 1
    trained = scorer + full * (layers + embeddings)
    # A trained weight has a gradient and two moments, all in fp32. Frozen embeddings are never sharded.
    state = (16 * trained + run.width * layers) // shards + run.width * embeddings
    if not run.sharded:
        return state, 4 * trained * (run.ranks > 1)  # DDP's buckets
    # The root unit with its gradients; this layer and the next; a layer's gradients, and their reduction.
    return state, 8 * (scorer + full * embeddings) + layer * (2 * run.width + full * (run.width + 4))


def _activations(run: Footprint, model: PretrainedConfig) -> tuple[int, int]:
    recipe = run.recipe
    shape = shape_of(model)
    itemsize = run.width
    hidden = model.hidden_size
    mlp = mlp_width(model)
    vocab = model.vocab_size
    query = shape.query_heads * shape.head_dim
    key = shape.kv_heads * shape.head_dim
    full = recipe.backbone == "full"
    # Bytes a token. Norms keep their inputs in fp32, and a linear map keeps its input only if it is trained.
    layer = 8 * hidden + 4 * (query + key) + itemsize * (2 * query + 2 * key + 3 * mlp)
    layer += full * (18 * hidden + itemsize * (2 * query + key + mlp))
    scorer = recipe.ranks_tokens * 8 * (key + shape.kv_heads * recipe.scorer_width)
    scorer += (recipe.scorer == "mlstm") * (8 * key + 80 * shape.kv_heads * recipe.memory_width)
    if recipe.activation_checkpointing:
        # Trained embeddings make the residual stream fp32. Keys and values wait for the score loss.
        kept = (4 if full else itemsize) * hidden + recipe.ranks_tokens * 2 * itemsize * key
        recomputed = layer + recipe.soft_gates * scorer
    else:
        kept = layer + (1 + recipe.soft_gates) * scorer
        recomputed = 0
    in_layer = run.tokens * (recomputed + 2 * itemsize * mlp + 8 * hidden)
    in_head = run.tokens * (16 * hidden + 24 * recipe.kl_top_k) + 12 * TOKENS_AT_ONCE * vocab
    in_head += full * (4 + itemsize) * hidden * vocab
    # A hybrid's other layers keep their input, or else about as much as one that attends.
    other = (4 if full else itemsize) * hidden if recipe.activation_checkpointing else layer
    all_kept = shape.layers * kept + (model.num_hidden_layers - shape.layers) * other
    return run.tokens * all_kept, max(in_layer, in_head)


def _count(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
