"""What kvpop reads from a model's configuration alone."""

from dataclasses import fields
from typing import Any

from transformers import PretrainedConfig

from kvpop.errors import KvpopError
from kvpop.hf.mamba import mamba_state
from kvpop.policy import Heads, LinearState, ModelShape

LINEAR = "linear_attention"
# Attention and Mamba side by side.
HYBRID = "hybrid"
_STATELESS = ("mlp", "moe")
_SLIDING = "sliding_attention"
_FULL = "full_attention"
_SIZES = {"num_attention_heads", "hidden_size", "sliding_window"}


class UnsupportedModelError(KvpopError):
    """kvpop could not reproduce this model, so it can neither run it nor train for it."""


def unsupported(config: PretrainedConfig, reason: str) -> KvpopError:
    return UnsupportedModelError(
        f"This model, of type {config.model_type}, is not supported: {reason}. Use a causal model with rotary "
        "positions whose attention keeps plain keys and values, such as Llama, Qwen, Gemma or Mistral."
    )


def layer_kinds(config: PretrainedConfig) -> list[str]:
    """For each of the decoder's layers before any that borrow keys, transformers' name for the way it attends."""
    text = config.get_text_config()
    borrowing = declared(text, "num_kv_shared_layers") or 0
    kinds = _all_kinds(text)
    return kinds[: text.num_hidden_layers - borrowing]


def lenders_of(config: PretrainedConfig) -> tuple[int, ...]:
    """For each layer that borrows keys and values, the number of its lender: the last of its kind that has some."""
    text = config.get_text_config()
    kinds = layer_kinds(config)
    last = {kinds[index]: number for number, index in enumerate(attending_indices(config))}
    borrowing = _all_kinds(text)[len(kinds) : text.num_hidden_layers]
    if not set(borrowing) <= set(last):
        raise unsupported(config, "some of its layers borrow keys and values that none of its layers keeps")
    return tuple(last[kind] for kind in borrowing)


def _all_kinds(text: PretrainedConfig) -> list[str]:
    if mamba_state(text):
        # Some of these families work it out from other settings.
        return text.layer_types
    usual = _SLIDING if declared(text, "sliding_window") else _FULL
    return declared(text, "layer_types") or [usual] * text.num_hidden_layers


def attending_indices(config: PretrainedConfig) -> list[int]:
    """Of the decoder's layers that keep keys and values."""
    return [index for index, kind in enumerate(layer_kinds(config)) if kind not in (LINEAR, *_STATELESS)]


def linear_indices(config: PretrainedConfig) -> list[int]:
    """Of those that keep a state of fixed size. A `HYBRID` layer keeps both."""
    return [index for index, kind in enumerate(layer_kinds(config)) if kind in (LINEAR, HYBRID)]


def rope_settings(config: PretrainedConfig) -> dict[str, Any]:
    """Empty for a family that has no RoPE."""
    return getattr(config.get_text_config(), "rope_parameters", None) or {}


def declared(config: PretrainedConfig, name: str) -> Any:
    """None unless the family knows the setting: a file may hold others, which the model ignores."""
    return getattr(config, name) if name in {field.name for field in fields(config)} else None


def shape_of(config: PretrainedConfig) -> ModelShape:
    text = config.get_text_config()
    # With "vision", only an image's tokens see ahead.
    sees_ahead = getattr(text, "use_bidirectional_attention", None) not in (None, False, "vision")
    if sees_ahead or not getattr(text, "is_causal", True):
        raise UnsupportedModelError("This model attends in both directions. kvpop needs a causal one.")
    if not (rope_settings(config) or mamba_state(text)) or config.is_encoder_decoder:
        raise unsupported(config, "it is neither a decoder with rotary positions nor a hybrid with Mamba")
    if uneven := sorted(_SIZES & set(getattr(text, "per_layer_attributes", None) or ())):
        raise unsupported(config, f"its layers differ in {' and '.join(uneven)}")
    lenders = lenders_of(config)
    if declared(text, "kv_lora_rank"):
        raise unsupported(config, "its attention is latent")
    if declared(text, "attention_hidden_size"):
        raise unsupported(config, "its layers share one attention block")
    kinds = layer_kinds(config)
    known = {_FULL, _SLIDING, *([LINEAR] if declared(text, "linear_num_value_heads") else [])}
    if mamba_state(text):
        known |= {LINEAR, HYBRID, *_STATELESS}
    if others := set(kinds) - known:
        raise unsupported(config, f"it has layers of the kind {min(others)}")
    if not attending_indices(config):
        raise unsupported(config, "none of its layers keeps keys and values")
    heads = tuple(_heads_of(text, index) for index in attending_indices(config))
    return ModelShape(
        query_heads=text.num_attention_heads,
        kv_heads=max(layer.kv_heads for layer in heads),
        head_dim=max(layer.head_dim for layer in heads),
        uneven_heads=heads if len(set(heads)) > 1 else (),
        lenders=lenders,
        hidden_size=text.hidden_size,
        sliding_windows=tuple(
            text.sliding_window if kinds[index] == _SLIDING else None for index in attending_indices(config)
        ),
        linear=_linear_state(text, len(linear)) if (linear := linear_indices(config)) else None,
    )


def _heads_of(text: PretrainedConfig, index: int) -> Heads:
    layer = text.per_layer_config[index] if getattr(text, "per_layer_attributes", None) else text
    return Heads(
        kv_heads=getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads,
        head_dim=getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads,
    )


def _linear_state(text: PretrainedConfig, layers: int) -> LinearState:
    if state := mamba_state(text, layers):
        return state
    heads = text.linear_num_value_heads
    keys = text.linear_key_head_dim
    values = text.linear_value_head_dim
    channels = 2 * text.linear_num_key_heads * keys + heads * values
    return LinearState(layers, (channels, text.linear_conv_kernel_dim), (heads, keys, values))


def exact_attention(config: PretrainedConfig) -> str | None:
    """The implementation to load a model with, if not transformers' default, which leaves out a soft cap."""
    return "eager" if getattr(config, "attn_logit_softcapping", None) else None


def rope_limit(config: PretrainedConfig) -> int | None:
    """The length past which the model changes its rotary frequencies, which stored keys cannot follow."""
    text = config.get_text_config()
    rope = rope_settings(config)
    if rope.get("rope_type") == "longrope" and rope["short_factor"] != rope["long_factor"]:
        return int(rope["original_max_position_embeddings"])
    return text.max_position_embeddings if rope.get("rope_type") == "dynamic" else None


def trained_length(config: PretrainedConfig) -> int:
    """The longest text that the model is meant for. Scaling is often switched on without raising the stated length."""
    text = config.get_text_config()
    rope = rope_settings(config)
    stated = text.max_position_embeddings
    if rope.get("rope_type") not in ("yarn", "linear"):
        return stated
    return max(stated, int(rope.get("original_max_position_embeddings", stated) * (rope.get("factor") or 1)))


def rope_period(config: PretrainedConfig) -> int | None:
    """`Rope.period`. None for a model that changes its frequencies, which is stopped at its `rope_limit` instead."""
    return None if rope_limit(config) else min(max(2, trained_length(config) // 2 * 2), 2**30)


def mlp_width(text: PretrainedConfig) -> int:
    """Return the summed width of the experts that one token passes."""
    width = getattr(text, "moe_intermediate_size", None) or text.intermediate_size
    return width * (getattr(text, "num_experts_per_tok", None) or 1)
