import pytest
import torch

from kvpop.kernels import future_attention, sparse_attention
from kvpop.kernels.future import reference

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-4, torch.bfloat16: 3e-2}


def check(path, query, keys, lse, window, sliding_window, softcap=None):
    arguments = (query, keys, lse, query.shape[-1] ** -0.5, window, sliding_window, softcap)
    found = path.kernel("future_attention")(*arguments)
    torch.testing.assert_close(
        found, reference.future_attention(*arguments), atol=TOLERANCES[query.dtype], rtol=0
    )


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("sliding_window", [None, 50])
def test_matches_the_twin(path, make_heads, sliding_window, dtype):
    path.require(dtype)
    batch, length, dim = path.pick(cpu=(2, 700, 32), interpreter=(1, 140, 16), cuda=(2, 1500, 128))
    query, keys = (make_heads(batch, heads, length, dim, dtype, path.device) for heads in (4, 2))
    check(path, query, keys, torch.randn(batch, length, 4, device=path.device).mT, 7, sliding_window)


def test_a_soft_cap(path, make_heads):
    query, keys = (make_heads(1, heads, 100, 16, device=path.device) for heads in (2, 1))
    check(path, query, keys, torch.randn(1, 2, 100, device=path.device), 7, None, softcap=0.8)


@pytest.mark.parametrize(
    ("group", "length", "dim", "window", "sliding_window"),
    [(1, 1, 8, 0, None), (1, 5, 8, 5, None), (7, 20, 96, 1, 2), (3, 20, 256, 4, 99), (1, 20, 64, 4, 4)],
)
def test_odd_shapes_and_empty_ranges(path, make_heads, group, length, dim, window, sliding_window):
    query, keys = (make_heads(2, heads, length, dim, device=path.device) for heads in (group, 1))
    check(path, query, keys, torch.randn(2, group, length, device=path.device), window, sliding_window)


@pytest.mark.parametrize("lse", [-200.0, 200.0])
def test_terms_beyond_the_range_of_fp32(path, make_heads, lse):
    query, keys = (make_heads(1, 1, 40, 16, device=path.device) for _ in range(2))
    check(path, query, keys, torch.full((1, 1, 40), lse, device=path.device), 3, None)


def test_bf16_stays_accurate_under_large_logits(device, make_heads):
    # A shared offset, as in trained models, lifts the logits to about 250, where bf16 steps by 1.
    query, keys = (make_heads(1, 2, 200, 64, device=device).mul(0.2).add(5.6).bfloat16() for _ in range(2))
    _, lse = sparse_attention(query, keys, keys, torch.full((1, 2, 200), 200, device=device), 0.125)
    arguments = (query, keys, lse, 0.125, 4)
    torch.testing.assert_close(
        future_attention(*arguments), reference.future_attention(*arguments), atol=0.05, rtol=0
    )


def test_with_no_window_each_query_hands_out_a_mass_of_one(device, make_heads):
    query, keys = (make_heads(1, 2, 60, 16, device=device).requires_grad_() for _ in range(2))
    _, lse = sparse_attention(query, keys, keys, torch.full((1, 2, 60), 60, device=device), 0.25)
    mass = future_attention(query, keys, lse, 0.25, window=0)
    assert not mass.requires_grad
    torch.testing.assert_close(mass.exp().sum(-1).cpu(), torch.full((1, 2), 60.0), atol=1e-3, rtol=0)
