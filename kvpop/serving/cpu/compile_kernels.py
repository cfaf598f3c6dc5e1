"""Compiles those of vLLM's own CPU kernels that serving needs.

vLLM's wheel has kernels only for CUDA, and its full build for CPUs downloads oneDNN. This needs g++ and libnuma-dev.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.utils.cpp_extension import include_paths, library_paths

SOURCES = [
    *("cpu_attn", "utils", "cpu_isa", "block_table", "input_batch", "spec_decode_utils"),
    *("activation", "layernorm", "pos_encoding", "sampling_kernels", "topk_topp_exact"),
]
# Operators whose code is in none of those files.
ABSENT = re.compile(
    r"dnn|&\w*(int8_quant|fp8_quant|moe|gdn|_delta|wna16|mla_|conv1d|selective_state|mamba_chunk)"
)
STATEMENT = re.compile(r"^  ops\.(?:def|impl)\(.*?\);$", re.DOTALL | re.MULTILINE)
DEFINES = ["VLLM_CPU_EXTENSION", "VLLM_STANDALONE_CPU_MRV2", "TORCH_EXTENSION_NAME=_C", "Py_LIMITED_API=3"]
INSTRUCTIONS = {"AVX512": ["f16c", "avx512f", "avx512vl", "avx512bw", "avx512dq"], "AVX2": ["f16c", "avx2"]}


def compile_kernels(sources: Path, output: Path) -> None:
    folder = sources / "csrc" / "cpu"
    headers = [sources / "csrc", *include_paths(), sysconfig.get_path("include")]
    compiler = ["g++", "-std=c++20", "-O2", "-fPIC", "-fopenmp", "-w", *(f"-I{each}" for each in headers)]
    compiler += [f"-D{name}" for name in DEFINES]
    capability = torch.backends.cpu.get_cpu_capability()
    compiler += [f"-m{name}" for name in INSTRUCTIONS[capability]]

    def run(*command: object) -> None:
        subprocess.run(list(map(str, command)), cwd=folder, check=True)

    run(sys.executable, "generate_cpu_attn_dispatch.py")
    bindings = (folder / "torch_bindings.cpp").read_text()
    bindings = STATEMENT.sub(lambda each: "" if ABSENT.search(each[0]) else each[0], bindings)
    (folder / "bindings.cpp").write_text(bindings)
    shutil.copy(Path(__file__).with_name("linear.cpp"), folder)
    # Parsing torch's headers takes longer than compiling most of the files.
    (folder / "torch.h").write_text("#include <torch/all.h>\n")
    run(*compiler, "-x", "c++-header", "torch.h")
    # Ranks talk through shared memory only with AVX-512, and otherwise through torch.distributed.
    names = [*SOURCES, "bindings", "linear", *(["shm"] if capability == "AVX512" else [])]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(lambda name: run(*compiler, "-include", "torch.h", "-c", f"{name}.cpp"), names))
    libraries = [*(f"-L{each}" for each in library_paths()), "-ltorch", "-ltorch_cpu", "-lc10", "-lnuma"]
    run("g++", "-shared", "-fopenmp", *(f"{name}.o" for name in names), *libraries, "-o", output)
