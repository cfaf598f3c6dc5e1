import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from kvpop.kernels import Gates, running_topk
from kvpop.kernels.sparse import gpu_blocks, gpu_flash, reference

WINDOW = 4
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture
def make_problem(make_heads):
    """The differentiable inputs (query, keys, values, then the gates' two tensors), and `ends`."""

    def make(device, batch, heads, group, queries, length, dim, slots, dtype=torch.float32, gated=True):
        leaves = [make_heads(batch, heads * group, queries, dim, dtype, device)]
        leaves += [make_heads(batch, heads, length, dim, dtype, device) for _ in range(2)]
        priorities, cutoffs = 3 * torch.randn(batch, heads, length), torch.randn(batch, heads, queries)
        ends = running_topk(priorities, slots, WINDOW).ends
        ends[..., : length - queries : 5] = 0
        priorities[..., :2], cutoffs[..., :3] = 1e9, -1e9
        leaves += [priorities.to(device), cutoffs.to(device)] if gated else []
        return [leaf.requires_grad_() for leaf in leaves], ends.to(device)

    return make


def run(attention, leaves, ends, softcap=None):
    """The output, the LSE, and the gradients of a loss on both."""
    gates = Gates(*leaves[3:], WINDOW) if leaves[3:] else None
    out, lse = attention(*leaves[:3], ends, leaves[0].shape[-1] ** -0.5, gates, softcap)
    generator = torch.Generator().manual_seed(1)
    loss = sum(
        (part * torch.randn(part.shape, generator=generator).to(part.device)).sum() for part in (out, lse)
    )
    return out, lse, *torch.autograd.grad(loss, [leaf for leaf in leaves if leaf.requires_grad])


def check(attention, leaves, ends, dtype=None, softcap=None):
    tolerance = TOLERANCES[dtype or leaves[0].dtype]
    twin = run(reference.sparse_attention, leaves, ends, softcap)
    for found, expected in zip(run(attention, leaves, ends, softcap), twin, strict=True):
        scale = max(1.0, expected.abs().max().item())
        torch.testing.assert_close(found, expected, atol=tolerance * scale, rtol=0)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("dense", [False, True])
def test_matches_the_twin(path, make_problem, dense, gated, dtype):
    path.require(dtype)
    batch, heads, group, length, dim, slots = path.pick(
        cpu=(2, 2, 3, 300, 32, 70), interpreter=(1, 1, 2, 140, 16, 20), cuda=(2, 2, 4, 1500, 128, 300)
    )
    slots = length if dense else slots
    problem = make_problem(path.device, batch, heads, group, length, length, dim, slots, dtype, gated)
    check(path.kernel("sparse_attention"), *problem)


@pytest.mark.parametrize("gated", [False, True])
def test_a_soft_cap(path, make_problem, gated):
    length = path.pick(cpu=150, interpreter=40, cuda=300)
    problem = make_problem(path.device, 1, 1, 2, length, length, 16, 20, gated=gated)
    check(path.kernel("sparse_attention"), *problem, softcap=0.8)


@pytest.mark.parametrize(
    "shape",  # batch, KV heads, group, queries, length, dim, slots
    [
        (1, 1, 1, 1, 1, 8, 8),
        (2, 2, 3, 1, 30, 8, 12),
        (1, 1, 7, 5, 40, 96, 12),
        (1, 2, 1, 130, 170, 64, 16),
        (1, 1, 2, 9, 20, 256, 64),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_odd_shapes_and_earlier_keys(path, make_problem, shape, dtype):
    check(path.kernel("sparse_attention"), *make_problem(path.device, *shape, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_one_query_without_gates(path, make_problem, dtype):
    check(path.kernel("sparse_attention"), *make_problem(path.device, 2, 2, 3, 1, 30, 8, 12, dtype, False))


@pytest.mark.parametrize("wanted", range(5))
def test_each_gradient_alone(path, make_problem, wanted):
    leaves, ends = make_problem(path.device, 1, 1, 2, 20, 30, 16, 12)
    leaves = [leaf.detach().requires_grad_(index == wanted) for index, leaf in enumerate(leaves)]
    check(path.kernel("sparse_attention"), leaves, ends)


def test_empty_slots_are_never_read(path, make_problem):
    leaves, ends = make_problem(path.device, 1, 2, 1, 10, 30, 16, 12)
    expected = run(path.kernel("sparse_attention"), leaves, ends)
    for leaf in leaves[1:4]:
        leaf.detach()[ends == 0] = torch.nan
    torch.testing.assert_close(run(path.kernel("sparse_attention"), leaves, ends), expected)


def test_a_strided_last_dimension(path, make_problem):
    leaves, ends = make_problem(path.device, 1, 1, 2, 20, 20, 16, 12)
    leaves[:3] = [leaf.detach().mT.contiguous().mT.requires_grad_() for leaf in leaves[:3]]
    check(path.kernel("sparse_attention"), leaves, ends)


def test_under_autocast_and_checkpointing(path, make_problem):
    dtype = path.pick(cpu=torch.bfloat16, interpreter=torch.float16, cuda=torch.bfloat16)
    leaves, ends = make_problem(path.device, 1, 2, 2, 30, 30, 64, 12)
    # RoPE leaves queries and keys in fp32 under autocast, while the values are cast.
    leaves[2] = leaves[2].detach().to(dtype).requires_grad_()

    def attention(*arguments):
        with torch.autocast(path.device, dtype):
            return checkpoint(path.kernel("sparse_attention"), *arguments, use_reentrant=False)

    check(attention, leaves, ends, dtype)


@pytest.mark.parametrize("chunk", [1, 1 << 24])
def test_the_index_lists_exactly_the_alive_keys(device, chunk, monkeypatch):
    monkeypatch.setattr(gpu_blocks, "_CHUNK_ELEMENTS", chunk)
    length, queries, block = 50, 37, 8
    ends = torch.randint(0, length + 1, (1, 3, length), device=device)
    index = gpu_blocks.alive_keys(ends, queries, block, multiple=4)
    for row, row_ends in enumerate(ends[0].tolist()):
        for number, first in enumerate(range(length - queries, length, block)):
            expected = [token for token, end in enumerate(row_ends[: first + block]) if end > first]
            assert index.counts[row, number] == len(expected)
            padding = [length] * (index.tokens.shape[-1] - len(expected))
            assert index.tokens[row, number].tolist() == expected + padding


@pytest.mark.parametrize(
    ("card", "slots", "dtype", "gated", "serves"),
    [
        ((8, 9), 40, torch.float16, False, True),
        ((9, 0), 40, torch.float16, False, True),
        ((7, 5), 40, torch.float16, False, False),
        ((10, 0), 40, torch.float16, False, False),
        ((12, 0), 40, torch.float16, False, False),
        ((9, 0), 20, torch.float16, False, False),
        ((9, 0), 40, torch.float32, False, False),
        ((9, 0), 40, torch.float16, True, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("path", ["interpreter"], indirect=True)
def test_flash_attn_serves_dense_passes_on_the_cards_it_is_built_for(
    path, make_problem, monkeypatch, card, slots, dtype, gated, serves
):
    calls = []

    def flash_attn_func(q, k, v, *, softmax_scale, causal, softcap, return_attn_probs):
        calls.append([each.is_contiguous() for each in (q, k, v)])
        assert causal and return_attn_probs
        vectors = [each.transpose(1, 2) for each in (q, k, v)]
        ends = torch.full(vectors[1].shape[:3], q.shape[1])
        out, lse = reference.sparse_attention(*vectors, ends, softmax_scale, None, softcap or None)
        return out.transpose(1, 2).contiguous(), lse, None

    module = ModuleType("flash_attn")
    module.__spec__ = ModuleSpec("flash_attn", None)
    module.flash_attn_func = flash_attn_func
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    monkeypatch.setattr(gpu_flash, "_runs_on", gpu_flash._runs_on.__wrapped__)
    check(
        path.kernel("sparse_attention"),
        *make_problem("cpu", 1, 2, 2, 40, 40, 16, slots, dtype, gated),
        softcap=0.8,
    )
    # It gets the vectors as the model lays them out, with no copy.
    assert calls == ([[True] * 3] if serves else [])
