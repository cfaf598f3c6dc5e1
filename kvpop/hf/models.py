"""Which models kvpop supports, and what it reads from them."""

import hashlib
import json
from collections.abc import Iterable
from itertools import groupby
from typing import Any

import numpy
import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from kvpop.cache.sizing import Room
from kvpop.errors import KvpopError, headline
from kvpop.export import Backbone
from kvpop.hf import shapes, tiny
from kvpop.kernels import Attention, Rope
from kvpop.policy import ModelShape

_FAMILIES = "Llama, Qwen2, Qwen3, Mistral, Phi3 and Gemma3"
_FINGERPRINT_SAMPLE = 4096


def load_model(
    name: str, dtype: torch.dtype = torch.float32, device: str | torch.device = "cpu"
) -> PreTrainedModel:
    """`name` is a Hub id, a folder, `tiny:FAMILY` or `random:SHAPE`."""
    config = load_config(name)
    if name.startswith(tiny.PREFIX):
        model = tiny.tiny_model(name.removeprefix(tiny.PREFIX), dtype=dtype)
    elif name.startswith(shapes.PREFIX):
        model = shapes.random_model(config, dtype, device)
    else:
        model = _load(AutoModelForCausalLM, name, dtype=dtype, use_safetensors=True)
    return model.to(device).eval()


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    if name.startswith(shapes.PREFIX):
        raise KvpopError(
            f"{name} has no tokenizer, and serves only `kvpop bench`. Name a real model, or tiny:llama."
        )
    return tiny.tiny_tokenizer() if name.startswith(tiny.PREFIX) else _load(AutoTokenizer, name)


def load_config(name: str) -> PretrainedConfig:
    """Refuses an unsupported model from its configuration alone, before its weights download."""
    if name.startswith(tiny.PREFIX):
        return tiny.tiny_config(name.removeprefix(tiny.PREFIX))
    config = shapes.random_config(name) if name.startswith(shapes.PREFIX) else _load(AutoConfig, name)
    shape_of(config)
    return config


def _load(loader: Any, name: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise KvpopError(
            f"Cannot load the model {name!r}; give a Hub id or a model's folder. {headline(error)}"
        ) from error


def shape_of(config: PretrainedConfig) -> ModelShape:
    text = config.get_text_config()
    if text.model_type not in tiny.FAMILIES or config.model_type not in (text.model_type, "gemma3"):
        raise KvpopError(
            f"Models of type {config.model_type!r} are not supported. kvpop works with {_FAMILIES}, "
            "whose layers all keep plain keys and values (no latent attention, no recurrent layers)."
        )
    if getattr(text, "use_bidirectional_attention", False) or not getattr(text, "is_causal", True):
        raise KvpopError("This model attends in both directions. kvpop needs a causal one.")
    window = None if text.model_type == "llama" else getattr(text, "sliding_window", None)
    by_layer = text.model_type not in ("llama", "mistral", "phi3")
    kinds = text.layer_types if by_layer else ["sliding_attention"] * text.num_hidden_layers
    return ModelShape(
        query_heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads,
        head_dim=getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads,
        hidden_size=text.hidden_size,
        horizons=tuple(window if kind == "sliding_attention" else None for kind in kinds),
    )


def rope_limit(config: PretrainedConfig) -> int | None:
    """The length past which the model changes its rotary frequencies, which stored keys cannot follow."""
    text = config.get_text_config()
    rope = text.rope_parameters
    if rope.get("rope_type") == "longrope" and rope["short_factor"] != rope["long_factor"]:
        return int(rope["original_max_position_embeddings"])
    return text.max_position_embeddings if rope.get("rope_type") == "dynamic" else None


def trained_length(config: PretrainedConfig) -> int:
    """The longest text that the model is meant for. Scaling is often switched on without raising the stated length."""
    text = config.get_text_config()
    rope, stated = text.rope_parameters, text.max_position_embeddings
    if rope.get("rope_type") not in ("yarn", "linear"):
        return stated
    return max(stated, int(rope.get("original_max_position_embeddings", stated) * (rope.get("factor") or 1)))


def rope_period(config: PretrainedConfig) -> int | None:
    """`Rope.period`. None for a model that changes its frequencies, which is stopped at its `rope_limit` instead."""
    return None if rope_limit(config) else min(max(2, trained_length(config) // 2 * 2), 2**30)


def layer_devices(model: PreTrainedModel) -> list[torch.device]:
    return [next(layer.parameters()).device for layer in model.get_decoder().layers]


def room_in(model: PreTrainedModel, memory: int) -> Room:
    return Room(memory, shape_of(model.config), model.dtype, len(list(groupby(layer_devices(model)))))


def layer_attention(decoder: PreTrainedModel, devices: list[torch.device]) -> list[Attention]:
    """With the model's own frequencies, which a cast of the model rounds."""
    config, period, found = decoder.config, rope_period(decoder.config), []
    for index, (horizon, device) in enumerate(zip(shape_of(config).horizons, devices, strict=True)):
        frequencies = getattr(decoder.rotary_emb, "inv_freq", None)
        if frequencies is None:
            frequencies = getattr(decoder.rotary_emb, f"{config.layer_types[index]}_inv_freq")
        rope = None if period is None else Rope(frequencies.to(device, torch.float32), period)
        found.append(Attention(decoder.layers[index].self_attn.scaling, horizon, rope=rope))
    return found


def numerics(model: PreTrainedModel) -> str:
    """What, beside the weights, decides the keys that a model computes."""
    return f"{model.dtype}, RoPE {json.dumps(model.config.get_text_config().rope_parameters, sort_keys=True)}"


def describe(model: PreTrainedModel) -> Backbone:
    return Backbone(
        name=model.config.name_or_path or f"an unnamed {model.config.model_type} model",
        fingerprint=fingerprint(model.config, map(signs_of, layer_matrices(model).values())),
        shape=shape_of(model.config),
    )


def layer_matrices(model: PreTrainedModel) -> dict[str, Tensor]:
    return {name: each for name, each in model.get_decoder().layers.named_parameters() if each.ndim == 2}


def signs_of(matrix: Tensor) -> bytes:
    """Of its first weights. Training flips a few, and a cast none."""
    signs = matrix.detach().flatten()[:_FINGERPRINT_SAMPLE].float().signbit()
    return numpy.packbits(signs.cpu().numpy()).tobytes()


def fingerprint(config: PretrainedConfig, signs: Iterable[bytes]) -> str:
    return hashlib.sha256(config.get_text_config().model_type.encode() + b"".join(signs)).hexdigest()[:16]
