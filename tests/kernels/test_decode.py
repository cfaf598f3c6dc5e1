import sys
from types import SimpleNamespace

import pytest
import torch

from kvpop.kernels import decode_attention
from kvpop.kernels.decode import gpu, reference

SLOTS, SCALE = 21, 0.3
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture
def check(make_heads):
    def check(attention, counts, dtype=torch.float32, device="cpu", group=3):
        query = make_heads(2, 2 * group, 1, 16, dtype, device)
        keys, values = (make_heads(2, 2, SLOTS, 16, dtype, device) for _ in range(2))
        if counts is None:
            filled, visible = None, torch.rand(2, 2, SLOTS, device=device) < 0.5
        else:
            filled = torch.tensor(counts, dtype=torch.int32, device=device)
            visible = (torch.arange(SLOTS, device=device) < filled[:, None, None]).expand(2, 2, SLOTS)
        expected = reference.decode_attention(query, keys, values, visible, SCALE)
        found = attention(query, keys, values, visible, SCALE, filled)
        torch.testing.assert_close(found, expected, atol=TOLERANCES[dtype], rtol=0)

    return check


@pytest.fixture
def flash_calls(monkeypatch):
    """Puts a stand-in for flash-attn on a pretended sm_80 card, and lists the calls to it."""
    calls = []

    def flash_attn_with_kvcache(q, k_cache, v_cache, *, cache_seqlens, softmax_scale, causal):
        calls.append(cache_seqlens)
        assert q.shape[1] == 1 and cache_seqlens.dtype == torch.int32 and not causal
        query, keys, values = (tensor.transpose(1, 2) for tensor in (q, k_cache, v_cache))
        visible = (torch.arange(keys.shape[2]) < cache_seqlens[:, None, None]).expand(keys.shape[:3])
        return reference.decode_attention(query, keys, values, visible, softmax_scale).transpose(1, 2)

    monkeypatch.setitem(
        sys.modules, "flash_attn", SimpleNamespace(flash_attn_with_kvcache=flash_attn_with_kvcache)
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    gpu._flash_kernel.cache_clear()
    yield calls
    gpu._flash_kernel.cache_clear()


def traced(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("counts", [None, [1, 9], [9, 9], [SLOTS, SLOTS]], ids=str)
@pytest.mark.parametrize("group", [1, 7])
def test_matches_the_twin(check, device, counts, dtype, group):
    check(decode_attention, counts, dtype, device, group)


@pytest.mark.parametrize("counts", [None, [4, 9]], ids=str)
def test_traces_as_one_graph(check, device, counts):
    check(traced(decode_attention), counts, torch.bfloat16, device)


@pytest.mark.parametrize("compiled", [False, True])
def test_flash_attn_serves_filled_caches(check, flash_calls, compiled):
    check(traced(gpu.decode_attention) if compiled else gpu.decode_attention, [4, 9], torch.bfloat16)
    assert len(flash_calls) == 1


@pytest.mark.parametrize("obstacle", ["fp32", "holes", "old card", "not installed"])
def test_sdpa_serves_where_flash_attn_cannot(check, flash_calls, monkeypatch, obstacle):
    if obstacle == "old card":
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    if obstacle == "not installed":
        monkeypatch.setitem(sys.modules, "flash_attn", None)
    dtype = torch.float32 if obstacle == "fp32" else torch.float16
    check(gpu.decode_attention, None if obstacle == "holes" else [4, 9], dtype)
    assert not flash_calls
