"""What tells one model from another."""

import hashlib
import json
from collections.abc import Iterable

import numpy
import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from kvpop.export import ModelIdentity
from kvpop.hf.configs import shape_of
from kvpop.hf.layers import weight_of

_SAMPLE = 4096


def numerics(model: PreTrainedModel) -> str:
    """What, beside the weights, decides the keys that a model computes."""
    return f"{model.dtype}, RoPE {json.dumps(model.config.get_text_config().rope_parameters, sort_keys=True)}"


def adapters_in_use(model: PreTrainedModel) -> dict[str, str]:
    """Empty for a plain model. PEFT switches and scales its adapters without changing a weight."""
    layers = (each for each in model.modules() if hasattr(each, "base_layer"))
    states = [
        (each.active_adapters, each.disable_adapters, getattr(each, "scaling", None)) for each in layers
    ]
    return {"adapters": hashlib.sha256(repr(states).encode()).hexdigest()[:12]} if states else {}


def describe(model: PreTrainedModel) -> ModelIdentity:
    layers, embeddings = model.get_decoder().layers, weight_of(model.get_input_embeddings(), "weight")
    return ModelIdentity(
        name=model.config.name_or_path or f"an unnamed {model.config.model_type} model",
        fingerprint=fingerprint(
            model.config, (sample_of(weight_of(layers, name)) for name in layer_matrices(model))
        ),
        shape=shape_of(model.config),
        embeddings=embeddings_fingerprint(model.config, embeddings),
        quantized=getattr(model, "is_quantized", False),
    )


def layer_matrices(model: PreTrainedModel) -> list[str]:
    return [name for name, each in model.get_decoder().layers.named_parameters() if each.ndim == 2]


def sample_of(matrix: Tensor) -> bytes:
    """The signs of its first weights. Training flips a few, and a cast none."""
    if matrix.dtype == torch.uint8:
        # Two codes a byte, which bitsandbytes may rearrange at any call. So they are only counted.
        counts = matrix.data.flatten().bincount(minlength=256).view(16, 16).cpu()
        return (counts.sum(0) + counts.sum(1)).numpy().tobytes()
    return numpy.packbits(matrix.detach().flatten()[:_SAMPLE].float().signbit().cpu().numpy()).tobytes()


def fingerprint(config: PretrainedConfig, samples: Iterable[bytes]) -> str:
    return hashlib.sha256(config.get_text_config().model_type.encode() + b"".join(samples)).hexdigest()[:16]


def embeddings_fingerprint(config: PretrainedConfig, embeddings: Tensor) -> str:
    """From all over the vocabulary: its first tokens are special ones, which training may never see."""
    return fingerprint(config, [sample_of(embeddings[:: -(-len(embeddings) // _SAMPLE), 0])])
