"""The entry point of the platform's own package, which vLLM calls in each of its processes."""

import os
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch


class PlainTorchvision(MetaPathFinder):
    """Offers a copy of torchvision without its operators, which on PyPI need CUDA. vLLM's Qwen3.5 imports it."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        folder = Path(__file__).with_name("vision")
        return PathFinder.find_spec(name, [str(folder)]) if name == "torchvision" else None


def platform() -> str:
    if find_spec("torchvision") is None:
        # Its import fails unless these two are at least declared.
        for name in ("nms", "qnms"):
            torch.library.define(
                f"torchvision::{name}", "(Tensor boxes, Tensor scores, float overlap) -> Tensor"
            )
        sys.meta_path.append(PlainTorchvision())
    # On this platform vLLM cannot choose cores for its threads, and would stop rather than leave them free.
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    return "kvpop_cpu_platform.vllm_platform.CpuWithoutTriton"
