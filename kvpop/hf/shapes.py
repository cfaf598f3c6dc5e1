"""Real models' shapes with random weights, for measuring cost without a download."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig, PreTrainedModel

from kvpop.errors import KvpopError

PREFIX = "random:"
_QWEN3 = {
    "vocab_size": 151936,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_SHAPES = {
    "qwen3-4b": {**_QWEN3, "hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True},
    "qwen3-8b": {**_QWEN3, "hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False},
}


def random_config(name: str) -> PretrainedConfig:
    """`name` is `random:SHAPE`."""
    shape = name.removeprefix(PREFIX).lower()
    if shape not in _SHAPES:
        raise KvpopError(
            f"There is no model {name!r}. Choose from: {', '.join(PREFIX + each for each in _SHAPES)}."
        )
    config = AutoConfig.for_model("qwen3", **_SHAPES[shape])
    config.name_or_path = PREFIX + shape
    return config


def random_model(config: PretrainedConfig, dtype: torch.dtype, device: str | torch.device) -> PreTrainedModel:
    # Drawn where they will stay: billions of draws take minutes on a CPU.
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)
