"""Compile the Triton kernels for a card that need not be there, and print their resources as JSON lines.

Usage: python compile_kernels.py CAPABILITY, with TRITON_INTERPRET unset. It calls the CUDA paths on CPU
tensors and compiles each launch instead of running it, so it sees the configurations that are really used.
"""

import functools
import itertools
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from kvpop.bench.samples import dirty_layer, requests_of
from kvpop.kernels import Attention, Gates, Quantizer, Rope, Smoothing, gpu_tiles, random_streams
from kvpop.kernels.future import gpu as future
from kvpop.kernels.paged import gpu as paged
from kvpop.kernels.scoring.gpu import hidden_scores, normed_vectors
from kvpop.kernels.scoring.gpu import priorities as flat_priorities
from kvpop.kernels.scoring.gpu_memory import add_due, recall
from kvpop.kernels.sparse import gpu as sparse
from kvpop.kernels.sparse.autograd import attend
from kvpop.kernels.topk import gpu as topk
from kvpop.scorers.base import WIDEST_IN_KERNELS, WIDEST_MEMORY_IN_KERNELS

TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.uint8: "*u8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    int: "i32",
    float: "fp32",
}


def compile_launch(kernel, *positional, capability, grid, warmup, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in named}
    arguments = dict(zip(kernel.arg_names, positional, strict=False)) | named
    signature, constants, alignment = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            # A real launch knows the alignment, and only then pipelines loads through shared memory.
            signature[parameter.name] = TYPES[value.dtype]
            if not parameter.do_not_specialize:
                alignment[index,] = [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = TYPES[type(value)]
            if type(value) is int and value % 16 == 0 and not parameter.do_not_specialize:
                alignment[index,] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, alignment)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    report = {
        "kernel": f"{kernel.fn.__module__}.{kernel.fn.__name__}",
        "constants": constants,
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "mma" in compiled.asm["ptx"],
        "loads_ahead": "cp.async" in compiled.asm["ptx"],
    }
    print(json.dumps(report, default=str), flush=True)


def launch_eviction():
    positions = torch.arange(5000, dtype=torch.int32)[None, None]
    for expiry in (None, positions + 4500):
        topk.running_topk(positions.float(), 4096, 256, expiry)


def launch_attention(dim, dtype, length=16):
    heads = torch.zeros(1, 1, length, dim, dtype=dtype, requires_grad=True)
    scores = torch.zeros(1, 1, length, requires_grad=True)
    future.future_attention(heads, heads, scores, 1.0, 2)
    dense, evicting = torch.full((1, 1, length), length), torch.arange(length)[None, None] + 4
    for ends, gates in itertools.product((dense, evicting), (None, Gates(scores, scores, 2))):
        attend(sparse, heads, heads, heads, ends, 1.0, gates)[0].sum().backward()


def launch_paged(dim, dtype):
    tokens = torch.zeros(3, 1, dim, dtype=dtype)
    mixed = requests_of([0, 0], [2, 1], [0, 0], 0, "cpu")._replace(steps=1)
    attention = Attention(1.0, rope=Rope(torch.zeros(dim // 2), 8192))
    full_precision = dirty_layer(1, [32], 8, tokens, attention)
    quantized = [dirty_layer(1, [32], 8, tokens, attention, Quantizer(bits, 4)) for bits in (4, 8)]
    smoothing = Smoothing(torch.zeros(1, 4, dim))
    quantized.append(quantized[0]._replace(attention=attention._replace(smoothing=smoothing)))
    capped = full_precision._replace(
        attention=Attention(1.0, 64, 30.0, torch.zeros(1), attention.rope), streams=random_streams(0, 0, 1)
    )
    others = [full_precision._replace(eviction=eviction) for eviction in ("gated", "rounds")]
    for layer in (full_precision, capped, *others, *quantized):
        priorities = torch.zeros(1, 3, dtype=layer.view("priorities").dtype)
        paged.paged_step(layer, requests_of([0], [1], [0], 0, "cpu"), *[tokens] * 4)
        paged.paged_chunk(layer, mixed, *[tokens] * 4, priorities, 0)
    normed_vectors(full_precision, mixed, (mixed.page, mixed.page), {"values": tokens}, dim, 1)


def launch_scorers(dtype):
    requests = requests_of([0], [2], [0], 0, "cpu")
    size = WIDEST_MEMORY_IN_KERNELS
    for width in (64, WIDEST_IN_KERNELS):
        hidden = torch.zeros(2, 2560, dtype=dtype)
        scores = hidden_scores(hidden, torch.zeros(2560, width), torch.zeros(width), torch.zeros(width, 8))
        matrix = torch.zeros(1, 8, size, size + 1)
        recall(requests, torch.zeros(8, 2, 2 * size + 2), torch.zeros(8, 2, size + width), matrix, scores)
    add_due(requests, scores, scores, torch.zeros(1, 8, 31))
    for priority_dtype, highest in ((torch.float32, 20.0), (torch.float64, None)):
        flat_priorities(scores, requests.page, torch.zeros(8).double(), priority_dtype, 0, 1, highest)


if __name__ == "__main__":
    card = int(sys.argv[1])
    JITFunction.run = functools.partialmethod(compile_launch, capability=card)
    for module in (gpu_tiles, paged, sparse):
        module.capability = lambda device: card // 10
    launch_eviction()
    if card < 80:
        # Such a card trains in fp32, and generates in fp16.
        launch_attention(128, torch.float32)
        launch_paged(128, torch.float16)
        launch_scorers(torch.float16)
    else:
        launch_scorers(torch.bfloat16)
        for head_dim in (64, 128):
            launch_attention(head_dim, torch.bfloat16)
            launch_paged(head_dim, torch.bfloat16)
