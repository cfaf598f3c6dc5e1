"""Tiny models with random weights and a byte tokenizer, for trying things out without a download."""

import zlib
from typing import Any

import torch
from numpy.random import RandomState
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

from kvpop.errors import KvpopError
from kvpop.hf.configs import exact_attention

PREFIX = "tiny:"
_SPECIAL_TOKENS = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# Wide enough for attention to be uneven, so that eviction changes the output.
_WEIGHT_SCALE = 0.15
_SHAPE = {
    "vocab_size": 256 + len(_SPECIAL_TOKENS),
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2**21,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SLIDING: dict[str, Any] = {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_HYBRID: dict[str, Any] = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 32}
_GRANITE_H: dict[str, Any] = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "position_embedding_type": "nope",
    "shared_intermediate_size": 32,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
_NEMOTRON_H: dict[str, Any] = {
    "num_hidden_layers": 6,
    "hybrid_override_pattern": "M*-M*E",
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 32,
    "n_routed_experts": 4,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 32,
}
_GEMMA4 = _SLIDING | {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": _SLIDING["layer_types"] * 2,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "vocab_size_per_layer_input": _SHAPE["vocab_size"],
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 30.0,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 96},
    "phi3": {"original_max_position_embeddings": 64},
    "gemma3_text": _SLIDING,
    "qwen3_moe": _EXPERTS,
    "mixtral": _LOCAL_EXPERTS,
    "smollm3": {"no_rope_layers": [1, 0]},
    "olmo2": {},
    "olmo3": _SLIDING,
    "granite": {"attention_multiplier": 0.2, "logits_scaling": 2.0},
    "glm4": {},
    "ministral": _SLIDING,
    "gemma2": _SLIDING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gemma4_text": _GEMMA4,
    "gpt_oss": _SLIDING | _LOCAL_EXPERTS | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "qwen3_next": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_5_text": _HYBRID,
    "granitemoehybrid": _GRANITE_H | _MAMBA2 | _LOCAL_EXPERTS,
    "nemotron_h": _NEMOTRON_H,
    "jamba": {"num_hidden_layers": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 128, "key_multiplier": 0.8, "lm_head_multiplier": 0.5},
}


def tiny_config(family: str, **overrides: Any) -> PretrainedConfig:
    if family not in FAMILIES:
        raise KvpopError(f"There is no tiny model {family!r}. Choose from: {', '.join(FAMILIES)}.")
    config = AutoConfig.for_model(family, **{**_SHAPE, **FAMILIES[family], **overrides})
    config.name_or_path = PREFIX + family
    return config


def tiny_model(
    family: str = "llama", seed: int = 0, dtype: torch.dtype = torch.float32, **overrides: Any
) -> PreTrainedModel:
    """With two layers that keep keys. The same arguments give the same weights, whatever the library versions."""
    config = tiny_config(family, **overrides)
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=exact_attention(config)
        )
    for name, weight in model.named_parameters():
        if weight.ndim > 1 or weight.min() < weight.max() or name.endswith(".dt_bias"):
            # NumPy's legacy generator is frozen for good, so an export of this model always finds it again.
            draws = RandomState([seed, zlib.crc32(name.encode())]).normal(0, _WEIGHT_SCALE, weight.shape)
            weight.data.copy_(torch.from_numpy(draws))
    return model.eval()


def tiny_tokenizer() -> PreTrainedTokenizerFast:
    """One token a byte, with a ChatML template."""
    symbols = _SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    pad, bos, eos = _SPECIAL_TOKENS
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=pad, bos_token=bos, eos_token=eos, chat_template=_CHAT_TEMPLATE
    )
