"""Loading the model that a command runs."""

from collections.abc import Sequence
from typing import Literal

import torch
import transformers

from kvpop.errors import KvpopError
from kvpop.hf.models import load_model
from kvpop.hf.policies import LoadedPolicy

Precision = Literal["auto", "float32", "bfloat16", "float16"]


def model_name(given: str, policies: Sequence[LoadedPolicy]) -> str:
    """The model asked for, or else the one that the first export was trained for."""
    names = [policy.export.config.backbone.name for policy in policies if policy.export is not None]
    if not given and not names:
        raise KvpopError("Name a model with --model, such as --model HuggingFaceTB/SmolLM2-135M-Instruct.")
    return given or names[0]


def open_model(name: str, device: str, dtype: Precision) -> transformers.PreTrainedModel:
    """By default a GPU in bf16, or else the CPU in fp32."""
    transformers.logging.disable_progress_bar()
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if device not in available and f"{device}:0" not in available:
        raise KvpopError(f"There is no device {device!r} here. Choose from: {', '.join(available)}.")
    if dtype == "auto":
        dtype = "float32" if device == "cpu" else "bfloat16"
    return load_model(name, getattr(torch, dtype), device)
