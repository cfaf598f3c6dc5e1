"""Which families the tests run, and how. `python tests/families.py` writes the manual's table from these lists."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from kvpop.hf.tiny import FAMILIES, tiny_config, tiny_tokenizer
from kvpop.serving.support import refusal

TABLE = Path(__file__).parents[1] / "docs/reference/families.md"
SERVED = [family for family in FAMILIES if refusal(tiny_config(family)) is None]
# On a CPU, vLLM has kernels for their linear layers only in bf16.
ONLY_BF16 = ["qwen3_next", "qwen3_5_text"]
ON_TWO_RANKS = ["llama", "qwen3_moe", "gpt_oss", "gemma4_text", "granitemoehybrid", "nemotron_h"]
REAL_WEIGHTS = {
    "llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granitemoehybrid": "ibm-granite/granite-4.0-350m",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
}
_ONE_LAYER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION = {
    "gemma3": _ONE_LAYER,
    "gemma4": _ONE_LAYER | {"num_key_value_heads": 1, "head_dim": 8},
    "qwen3_5": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 1,
        "out_hidden_size": 64,
    },
}
_LINEAR_HEADS = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 1024}
_FOR_VLLM = {
    "gpt_oss": {
        "rope_parameters": _YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
        "max_position_embeddings": 2048,
    },
    "gemma4_text": {"global_head_dim": 64},
    "qwen3_next": _LINEAR_HEADS,
    "qwen3_5_text": _LINEAR_HEADS,
    "granitemoehybrid": {"mamba_d_head": 32},
    "falcon_h1": {"mamba_d_head": 32, "mamba_d_ssm": 256},
}


def for_vllm(family):
    """What a tiny model needs for vLLM's own classes and kernels, which take no head of fewer than 32 dimensions."""
    return {"head_dim": 32, "hidden_size": 128, "max_position_embeddings": 4096} | _FOR_VLLM.get(family, {})


def saved_image_model(family, folder, **overrides):
    """A checkpoint that also reads images."""
    text = tiny_config(f"{family}_text", **overrides).to_dict()
    config = AutoConfig.for_model(family, text_config=text, vision_config=VISION[family])
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return AutoModelForImageTextToText.from_pretrained(folder), folder


def page():
    rows = []
    for family in FAMILIES:
        served = "no" if family not in SERVED else "in bf16" if family in ONLY_BF16 else "yes"
        two_ranks = "yes" if family in ON_TWO_RANKS else ""
        images = "yes" if family.removesuffix("_text") in VISION else ""
        real = f"`{REAL_WEIGHTS[family]}`" if family in REAL_WEIGHTS else ""
        rows.append(f"| `{family}` | yes | {served} | {two_ranks} | {images} | {real} |\n")
    return _INTRODUCTION + "".join(rows) + _NOTES


_INTRODUCTION = """# Model families

What the tests run for each family, all on a CPU. Each has a tiny model with random weights, such as `tiny:gpt_oss`.
A family that is not here may well work: kvpop [accepts a model by what its layers do](../generation.md#models).

- **`attach` and `fit`:** the logits equal those of a dense pass with the evicted tokens masked, and scorers train.
- **Served:** in real vLLM, greedy tokens equal `attach`'s under eviction, with learned scorers at 16 and 4 bits, and
  stock vLLM's when nothing is evicted. Where a CPU forces bf16, the gap to `attach` is compared with stock vLLM's own
  gap to transformers.
- **Two ranks:** the same tokens under tensor parallelism.
- **Image checkpoint:** the form that also reads images works for text, in `attach`, `fit` and the server.
- **Real weights:** this model has answered through the server.

| Family | `attach` and `fit` | Served | Two ranks | Image checkpoint | Real weights |
|---|---|---|---|---|---|
"""
_NOTES = """
vLLM 0.36.0 has no class for Jamba. granite-4.0-350m has neither Mamba layers nor experts,
so none of those has run with real weights.
"""

if __name__ == "__main__":
    TABLE.write_text(page())
