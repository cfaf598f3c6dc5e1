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
    # Experts, Mamba layers, and Qwen's linear layers.
    *("cpu_fused_moe", "mamba_cpu", "sgl-kernels/fla"),
]
# Operators whose code is in none of those files.
ABSENT = re.compile(r"dnn|&\w*(int8_quant|fp8_quant|4bit_int_moe|wna16|mla_)")
# On a CPU with bf16 instructions, vLLM insists on a convolution that uses them.
CONVOLUTION = re.compile(r'"causal_conv1d_(weight_pack|fwd_cpu|update_cpu)\b')
CONVOLUTION_FLAGS = ["-mavx512bf16", "-mavx512vnni", "-mamx-bf16", "-mamx-tile"]
STATEMENT = re.compile(r"^  ops\.(?:def|impl)\(.*?\);$", re.DOTALL | re.MULTILINE)
# A function on one line among the declarations. Only one file may have it.
DEFINITION = re.compile(r"^void \w+\(\) \{.*\}$", re.MULTILINE)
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
    _write_bindings(folder)
    shutil.copy(Path(__file__).with_name("linear.cpp"), folder)
    # Parsing torch's headers takes longer than compiling most of the files.
    (folder / "torch.h").write_text("#include <torch/all.h>\n")
    run(*compiler, "-x", "c++-header", "torch.h")
    jobs = {name: ["-include", "torch.h"] for name in [*SOURCES, "bindings", "linear"]}
    # No loop is in it, and to optimize it takes a minute.
    jobs["bindings"].append("-O0")
    if capability == "AVX512":
        # Without it, ranks talk through torch.distributed in place of shared memory.
        jobs["shm"] = ["-include", "torch.h"]
    if torch.cpu._is_avx512_bf16_supported():
        jobs |= dict.fromkeys(["sgl-kernels/conv", "convolution_bindings"], CONVOLUTION_FLAGS)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(lambda name: run(*compiler, *jobs[name], "-c", f"{name}.cpp"), jobs))
    objects = [f"{Path(name).name}.o" for name in jobs]
    libraries = [*(f"-L{each}" for each in library_paths()), "-ltorch", "-ltorch_cpu", "-lc10", "-lnuma"]
    run("g++", "-shared", "-fopenmp", *objects, *libraries, "-o", output)


def _write_bindings(folder: Path) -> None:
    """Write the files that make operators of the compiled functions, from vLLM's own for its full build."""
    complete = (folder / "torch_bindings.cpp").read_text()
    present = STATEMENT.sub(lambda each: "" if ABSENT.search(each[0]) else each[0], complete)
    (folder / "bindings.cpp").write_text(present)
    declarations = DEFINITION.sub("", complete.partition("TORCH_LIBRARY_EXPAND(")[0])
    statements = "\n".join(filter(CONVOLUTION.search, STATEMENT.findall(complete)))
    fragment = f"TORCH_LIBRARY_FRAGMENT(_C, ops) {{\n{statements}\n}}\n"
    (folder / "convolution_bindings.cpp").write_text(declarations + fragment)
