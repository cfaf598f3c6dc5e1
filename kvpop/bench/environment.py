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
from kvpop.bench.floors import dtype_name

_LIBRARIES = ("torch", "transformers", "numba", "numpy", "triton", "flash-attn")


def environment(model: PreTrainedModel) -> dict[str, Any]:
    device = model.device
    versions = {"kvpop": __version__, "python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return {
        "model": shown_name(model.config.name_or_path),
        "device": device.type,
        "device_name": torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name(),
        "threads": torch.get_num_threads(),
        "dtype": dtype_name(model.dtype),
        "versions": versions,
    }


def shown_name(name: str) -> str:
    """Results get published, so a folder appears without its path."""
    return Path(name).resolve().name if name and Path(name).is_dir() else name


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
