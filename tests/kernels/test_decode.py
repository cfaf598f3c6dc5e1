import sys
from types import SimpleNamespace

import pytest
import torch

from kvpop.kernels import decode_attention
from kvpop.kernels.decode import reference

SCALE = 0.3
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
EVEN, PACKED = (75, 75), (5, 140)


@pytest.fixture
def check(make_heads):
    def check(attention, lengths, sizes=EVEN, dtype=torch.float32, device="cpu", group=3, dim=16):
        query = make_heads(2, 2 * group, 1, dim, dtype, device)
        layout = (2, sizes[0]) if sizes == EVEN else (1, sum(sizes))
        keys, values = (make_heads(2, *layout, dim, dtype, device).contiguous() for _ in range(2))
        bounds = None if sizes == EVEN else torch.tensor([0, *sizes], device=device).cumsum(0)
        lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        expected = reference.decode_attention(query, keys, values, lengths, SCALE, bounds)
        found = attention(query, keys, values, lengths, SCALE, bounds)
        torch.testing.assert_close(found, expected, atol=TOLERANCES[dtype], rtol=0)

    return check


def test_the_twin_reads_only_the_filled_slots_of_a_querys_own_head():
    query, keys = torch.zeros(2, 2, 1, 1), torch.zeros(2, 1, 6, 1)
    values = torch.arange(6.0).expand(2, 1, 6)[..., None]
    found = reference.decode_attention(query, keys, values, torch.tensor([1, 3]), 1, torch.tensor([0, 2, 6]))
    torch.testing.assert_close(found.flatten(), torch.tensor([0, 2, 0.5, 3]))


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("sizes", [EVEN, PACKED], ids=str)
@pytest.mark.parametrize(
    ("lengths", "group", "dim"), [([1, 70], 1, 16), ([9, 9], 7, 24), ([1000, 140], 20, 16)]
)
def test_matches_the_twin(check, path, monkeypatch, lengths, sizes, dtype, group, dim):
    path.require(dtype)
    if path.name == "interpreter":
        # Fewer programs to interpret, and more than one tile for each.
        monkeypatch.setattr("kvpop.kernels.decode.gpu._MOST_SPLITS", 2)
    check(path.kernel("decode_attention"), lengths, sizes, dtype, path.device, group, dim)


@pytest.mark.parametrize("dim", [1, 64, 80, 96, 256])
def test_head_dims_that_fill_the_cpus_vectors_or_do_not(check, dim):
    check(decode_attention, [3, 74], PACKED, dim=dim)


def test_a_slot_past_the_length_is_never_read(make_heads):
    query, keys, values = (make_heads(1, 1, length, 24).contiguous() for length in (1, 9, 9))
    arguments = (query, keys, values, torch.tensor([5], dtype=torch.int32), SCALE)
    expected = decode_attention(*arguments)
    keys[:, :, 5:] = values[:, :, 5:] = torch.nan
    assert torch.equal(decode_attention(*arguments), expected)


@pytest.mark.parametrize("sizes", [EVEN, PACKED], ids=str)
def test_traces_as_one_graph(check, device, sizes):
    traced = torch.compile(decode_attention, fullgraph=True, backend="aot_eager")
    check(traced, [4, 9], sizes, torch.bfloat16, device)


@pytest.mark.parametrize(
    ("sizes", "dtype", "serves"),
    [(EVEN, torch.float16, True), (EVEN, torch.float32, False), (PACKED, torch.float16, False)],
)
def test_flash_attn_serves_even_heads_in_half_precision(check, path, monkeypatch, sizes, dtype, serves):
    from kvpop.kernels.decode import gpu

    calls = []

    def flash_attn_with_kvcache(q, k_cache, v_cache, *, cache_seqlens, softmax_scale, causal):
        calls.append(cache_seqlens.tolist())
        assert q.shape[1] == 1 and cache_seqlens.dtype == torch.int32 and not causal
        vectors = (tensor.transpose(1, 2) for tensor in (q, k_cache, v_cache))
        return reference.decode_attention(*vectors, cache_seqlens, softmax_scale).transpose(1, 2)

    stand_in = SimpleNamespace(flash_attn_with_kvcache=flash_attn_with_kvcache)
    monkeypatch.setitem(sys.modules, "flash_attn", stand_in)
    monkeypatch.setattr(gpu, "_flash_kernel", gpu._flash_kernel.__wrapped__)
    check(path.kernel("decode_attention"), [4, 1000], sizes, dtype, path.device)
    assert calls == ([[4, 75]] if serves and path.name != "cpu" else [])
