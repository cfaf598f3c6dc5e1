"""On x86, vLLM wants a build of Triton that PyPI lacks. For other processors it has a runner that needs none."""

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
        torch.ops.load_library(Path(__file__).with_name("kernels.so"))
