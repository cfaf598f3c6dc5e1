"""What a run was measured on."""

import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from kvpop import __version__

_LIBRARIES = ("torch", "transformers", "numba", "numpy", "triton", "flash-attn")


def environment(model: PreTrainedModel) -> dict[str, Any]:
    """Results get published, so a model's folder appears without its path."""
    name, device = model.config.name_or_path, model.device
    versions = {"kvpop": __version__, "python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return {
        "model": Path(name).resolve().name if Path(name).is_dir() else name,
        "device": device.type,
        "device_name": torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name(),
        "threads": torch.get_num_threads(),
        "dtype": str(model.dtype).removeprefix("torch."),
        "versions": versions,
    }


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
