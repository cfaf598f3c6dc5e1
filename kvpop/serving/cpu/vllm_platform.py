"""On x86, vLLM wants a build of Triton that PyPI lacks. For other processors it has a runner that needs none."""

import os
from pathlib import Path

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class CpuWithoutTriton(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        # torch and oneDNN would each keep code for 1,024 shapes, and memory would grow until they had.
        for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
            os.environ.setdefault(name, "64")
        torch.ops.load_library(Path(__file__).with_name("kernels.so"))
