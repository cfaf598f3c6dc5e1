"""Loading a model, its tokenizer or its configuration by name."""

from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from kvpop.errors import KvpopError, headline
from kvpop.hf import shapes, tiny
from kvpop.hf.configs import exact_attention
from kvpop.hf.spec import model_spec
from kvpop.transfers import transferring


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
        model = _load(
            AutoModelForCausalLM,
            name,
            dtype=dtype,
            use_safetensors=True,
            # On a GPU transformers would download kernels from the Hub, and some of them pass on no gradient.
            use_kernels=False,
            attn_implementation=exact_attention(config),
        )
    return model.to(device).eval()


def usual_dtype(device: str | torch.device) -> torch.dtype:
    """bf16 on a GPU, fp16 on one from before Ampere (such as a T4), which would only emulate it, and else fp32."""
    if torch.device(device).type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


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
    model_spec(config)
    return config


def _load(loader: Any, name: str, **options: Any) -> Any:
    with transferring(f"Cannot load the model {name!r}, which is not a folder here"):
        try:
            return loader.from_pretrained(name, trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            raise KvpopError(
                f"Cannot load the model {name!r}; give a Hub id or a model's folder. {headline(error)}"
            ) from error
