"""Loading the model that a workflow runs."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import transformers

from kvpop.cache_config import Placement
from kvpop.errors import KvpopError
from kvpop.eval.settings import EngineName, Precision
from kvpop.export.local_names import loadable_name
from kvpop.hf.configs import shape_of
from kvpop.hf.layers import placement_of
from kvpop.hf.models import load_config, load_model, usual_dtype
from kvpop.hf.source import ModelSource
from kvpop.loading import LoadedPolicy
from kvpop.policy import ModelShape


def model_name(given: str, policies: Sequence[LoadedPolicy]) -> str:
    """The model asked for, or else the one that the first export was trained for."""
    trained_for = [export.config.backbone for policy in policies for export in policy.exports]
    if not given and not trained_for:
        raise KvpopError("Name a model with --model, such as --model HuggingFaceTB/SmolLM2-135M-Instruct.")
    return given or loadable_name(trained_for[0])


def shape_if_named(model: str) -> ModelShape | None:
    """Return the shape of the `model` that was asked for, or None if that is empty."""
    return shape_of(load_config(model)) if model else None


def placement_for(source: ModelSource, devices: Sequence[str], dtype: Precision) -> Placement:
    """Return what the model will be once it is loaded."""
    if source.loaded:
        return placement_of(source.loaded)
    return Placement(shape_of(source.config), dtype_of(source, devices, dtype))


def dtype_of(source: ModelSource, devices: Sequence[str], dtype: Precision) -> torch.dtype:
    return source.loaded.dtype if source.loaded else getattr(torch, placement(devices, dtype)[1])


def placement(devices: Sequence[str], dtype: Precision) -> tuple[list[str], Precision]:
    """By default a GPU if there is one, in its `usual_dtype`."""
    chosen = [
        ("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name for name in devices
    ]
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    for device in chosen:
        if device not in available and f"{device}:0" not in available:
            raise KvpopError(f"There is no device {device!r} here. Choose from: {', '.join(available)}.")
    if dtype == "auto":
        dtype = cast(Precision, str(usual_dtype(chosen[0])).removeprefix("torch."))
    return chosen, dtype


def check_engine(engine: EngineName, arguments: dict[str, Any] | None, devices: Sequence[str]) -> None:
    if engine != "vllm" and arguments:
        raise KvpopError("--engine_args are for vLLM. Add --engine vllm, or leave them out.")
    if engine == "vllm" and list(devices) != ["auto"]:
        raise KvpopError(
            "vLLM picks its own devices. Leave out --device, and set CUDA_VISIBLE_DEVICES, or tensor_parallel_size "
            "in --engine_args."
        )


def open_model(name: str, device: str, dtype: Precision) -> transformers.PreTrainedModel:
    transformers.logging.disable_progress_bar()
    (device,), dtype = placement([device], dtype)
    return load_model(name, getattr(torch, dtype), device)
