"""What the CPU's attention kernels share: vector arithmetic, and torch's threads."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numba
import pytest
import torch
import torch.nn.functional as F

from kvpop.bench.samples import dirty_layer, requests_of
from kvpop.kernels import (
    Attention,
    Gates,
    cpu_threads,
    future_attention,
    paged_chunk,
    paged_step,
    running_topk,
    sparse_attention,
)
from kvpop.kernels.arithmetic import LN_2
from kvpop.kernels.cpu_tiles import exp2, log2_sigmoid
from kvpop.kernels.cpu_vectors import LANES, load, store, widen

A_DECODING_STEP = 8 * 9 * 512


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def in_lanes(function, numbers):
    @numba.njit
    def apply(tile):
        for row in range(len(tile)):
            store(tile, row, function(load(tile, row)))

    result = numbers.clone()
    apply(result.view(-1, LANES).numpy())
    return result.double()


def through_pages(query, keys, values, slots):
    """The first row of `[b, heads, T, D]`: all but its last token as a chunk, and that as a step."""
    vectors = [each.detach()[0].transpose(0, 1) for each in (query, keys, values)]
    heads, early, out = keys.shape[1], keys.shape[2] - 1, torch.zeros(vectors[0].shape)
    layer = dirty_layer(1, [slots] * heads, 8, keys, Attention(0.25))
    paged_chunk(
        layer,
        requests_of([0], [early], [0], 0, "cpu"),
        *vectors,
        out,
        torch.zeros(heads, early + 1).double(),
        0,
    )
    paged_step(layer, requests_of([0], [1], [early], 0, "cpu"), *(each[early:] for each in (*vectors, out)))
    return out


@pytest.mark.parametrize(("dtype", "carrier"), [(torch.bfloat16, torch.uint16), (torch.float16, torch.int16)])
def test_every_16_bit_float_widens_exactly(dtype, carrier):
    @numba.njit
    def apply(wide, bits):
        for index in range(len(bits)):
            wide[index] = widen(bits[index])

    bits, wide = torch.arange(2**16).to(carrier), torch.empty(2**16)
    apply(wide.numpy(), bits.numpy())
    torch.testing.assert_close(wide, bits.view(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_exp2_has_the_precision_of_fp32():
    exponents = torch.linspace(-59, 1, 200 * LANES)
    exponents[:2] = torch.tensor([-torch.inf, torch.nan])
    expected = exponents.double().exp2()
    torch.testing.assert_close(in_lanes(exp2, exponents), expected, rtol=3e-7, atol=0, equal_nan=True)


def test_gates_have_the_precision_of_fp32():
    margins = torch.linspace(-50, 50, 200 * LANES)
    margins[:3] = torch.tensor([-2e9, 2e9, torch.inf])
    expected = F.logsigmoid(margins.double()) / LN_2
    torch.testing.assert_close(in_lanes(log2_sigmoid, margins), expected, rtol=1e-6, atol=1e-7)


def test_a_nan_key_shows_in_the_results(make_heads):
    query, keys = (make_heads(1, 1, 70, 16) for _ in range(2))
    keys[0, 0, 3, 0] = torch.nan
    out, lse = sparse_attention(query, keys, query, torch.full((1, 1, 70), 70), 0.25)
    assert out[:, :, 3:].isnan().all() and lse[:, :, 3:].isnan().all()
    masses = future_attention(query, keys, torch.zeros_like(lse), 0.25, 1)
    assert masses.isnan().flatten().nonzero().tolist() == [[3]]
    assert through_pages(query, keys, query, 70)[3:].isnan().all()


def test_threads_change_only_the_order_of_a_tokens_gradient(make_heads, threads, monkeypatch):
    monkeypatch.setattr(cpu_threads, "_WORTH_THREADS", 0)
    leaves = [make_heads(2, heads, 400, 16) for heads in (4, 2, 2)] + list(torch.randn(2, 2, 2, 400))
    query, keys, values, *gates = (leaf.requires_grad_() for leaf in leaves)
    ends = running_topk(gates[0], 40, 8).ends

    def results(count):
        threads(count)
        out, lse = sparse_attention(query, keys, values, ends, 0.25, Gates(*gates, 8))
        step = through_pages(query, keys, values, 40)
        forward = out, lse, step, future_attention(query, keys, lse, 0.25, 8, 250)
        return forward, torch.autograd.grad(out, leaves, query)

    alone, shared, again = results(1), results(3), results(3)
    torch.testing.assert_close(shared[0], alone[0], rtol=0, atol=0)
    torch.testing.assert_close(shared[1], alone[1], rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(again, shared, rtol=0, atol=0)


@pytest.mark.skipif(
    sys.platform != "linux", reason="other builds of torch may have no OpenMP runtime to share"
)
@pytest.mark.parametrize("count", [3, 16])
def test_each_of_torchs_threads_runs_the_kernel(threads, count):
    threads(count)
    seen = set()
    cpu_threads.share_tasks(lambda _: seen.add(threading.get_ident()), logits=A_DECODING_STEP)
    assert len(seen) == count and threading.get_ident() in seen


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_an_error_on_a_thread_reaches_the_caller(threads, error):
    def kernel(_):
        raise error

    threads(3)
    with pytest.raises(error):
        cpu_threads.share_tasks(kernel, logits=A_DECODING_STEP)


@pytest.mark.slow
def test_the_narrow_vectors_of_other_processors_match_the_twins():
    script = (
        "import torch; from kvpop.bench.checks import check_kernels; from kvpop.kernels.cpu_vectors import LANES;"
        "assert LANES == 16; check_kernels(torch.device('cpu'))"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"NUMBA_CPU_NAME": "generic"}, check=True)


def test_kept_code_is_reused_until_its_file_changes(tmp_path):
    shutil.copy(Path(cpu_threads.__file__).with_name("cpu_compile.py"), tmp_path)
    script = tmp_path / "kernel.py"
    source = (
        "from cpu_compile import compiled\n"
        "@compiled\ndef size(): return SIZE\nprint(size(), len(size.stats.cache_hits))"
    )
    for size, hits in ((1, 0), (1, 1), (20, 0)):
        script.write_text(source.replace("SIZE", str(size)))
        assert subprocess.check_output([sys.executable, script], text=True).split() == [str(size), str(hits)]
