"""Slots of 8 and 4 bits, and `memory=`."""

import pytest
import torch
from support import WINDOW, assert_close, attach, feed, greedy, held, masked_logits, tokens, visibility

import kvpop
from kvpop.hf.tiny import tiny_model
from kvpop.kernels import Quantizer

UNEVEN = [[1, 4], [3, 2]]


def distance(first, second):
    return (first - second).abs().mean()


@pytest.mark.parametrize("dim", [16, 64, 80, 128])
@pytest.mark.parametrize(("bits", "errors"), [(4, (0.055, 0.21)), (8, (0.004, 0.014))])
def test_rounding_error_is_small_even_beside_one_huge_number(dim, bits, errors):
    vectors = torch.randn(2, 500, dim, generator=torch.Generator().manual_seed(0))
    vectors[..., 3] *= 4 if dim > 64 else 30
    quantizer = Quantizer(bits, 0)
    codes, scales = quantizer.quantize(*vectors)
    assert codes.nbytes == 2 * 500 * dim * bits // 8
    for given, back, most in zip(vectors, quantizer.dequantize(codes, scales), errors, strict=True):
        assert (back - given).norm() / given.norm() < most * (1.25 if dim > 64 else 1)
        assert (back * given).sum() / given.square().sum() == pytest.approx(1, abs=1e-3)
    assert not torch.stack(quantizer.dequantize(*quantizer.quantize(*0 * vectors))).any()


@pytest.mark.parametrize(
    ("family", "bits", "sizes"),
    [("llama", 4, 1), ("llama", 4, [5, 60, 1, 34]), ("llama", 8, 100), ("gemma3_text", 4, 17)],
)
def test_any_chunking_equals_the_masked_pass_over_rounded_tokens(family, bits, sizes):
    model, text = tiny_model(family), tokens(100)
    _, seen = visibility(model, "random", text, allocation=UNEVEN)
    rounded, plain = (masked_logits(model, text, seen, bits=each) for each in (bits, 16))
    with attach(model, "random", bits=bits, allocation=UNEVEN) as cache:
        logits = feed(model, cache, text, sizes)
    # Now and then a number on the edge between two levels goes the other way.
    assert distance(logits, rounded) < distance(plain, rounded) / 5
    assert_close(logits[:, :WINDOW], plain[:, :WINDOW])


def test_scorers_keep_the_same_tokens_in_the_first_layer_at_any_width(model, policy):
    kept = []
    for bits, sizes in ((16, 100), (4, 1), (4, 23), (8, 100)):
        with attach(model, policy, bits=bits) as cache:
            feed(model, cache, tokens(100), sizes)
            kept.append(held(cache)[0])
    assert all(each == kept[0] for each in kept)


@pytest.mark.parametrize(("bits", "slot"), [(16, 2 * 16 * 4 + 12), (8, 2 * 16 + 12), (4, 16 + 12)])
def test_bytes_of_a_slot(model, bits, slot):
    sizes = []
    for budget in (64, 128):
        with attach(model, "streaming", budget, bits=bits) as cache:
            cache.prefill(tokens(1))
            sizes.append(cache.nbytes)
    assert sizes[1] - sizes[0] == 64 * 2 * 2 * slot


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_packed_cache_is_saved_forked_and_tied_to_its_bits(family, tmp_path):
    model, text = tiny_model(family), tokens(90, rows=2)
    with attach(model, "random", bits=4, allocation=UNEVEN) as cache:
        cache.prefill(text[:, :70])
        cache.save(tmp_path / "cache")
        expected = feed(model, cache.fork(), text[:, 70:], 7)
        cache.load(tmp_path / "cache")
        assert_close(feed(model, cache, text[:, 70:], 7), expected)
    with (
        attach(model, "random", bits=16, allocation=UNEVEN) as cache,
        pytest.raises(kvpop.KvpopError, match="bits 4"),
    ):
        cache.load(tmp_path / "cache")


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize("memory", [30_000, "41kB", "0.1 MiB"])
def test_memory_gives_the_largest_budget_that_fits(family, bits, memory):
    model, most = tiny_model(family), {30_000: 30_000, "41kB": 41_000, "0.1 MiB": 104_857}[memory]

    def nbytes(budget, **settings):
        with attach(model, "random", budget, bits=bits, **settings) as cache:
            cache.prefill(tokens(10, rows=2))
            return cache.nbytes // 2, cache.positions(1).shape[-1]

    taken, slots = nbytes(None, memory=memory)
    assert taken <= most < nbytes(slots + 1)[0]
    assert nbytes(None, memory=memory, allocation=UNEVEN, protect_prompt=True)[0] <= most


def test_memory_counts_a_policys_state_and_holds_no_snapshot(model, trained):
    text = tokens(120)
    for policy in (trained["mlstm"], "snapkv"):
        with attach(model, policy, None, memory=70_000) as cache:
            greedy(model, cache, text[:, :60])
            edited = greedy(model, cache, text)[1]
            assert 69_000 < cache.nbytes <= 70_000
            cache.reset()
            assert_close(edited, greedy(model, cache, text)[1])


def test_where_every_sliding_window_fits_the_rest_of_the_memory_is_room_for_a_prompt_and_a_snapshot():
    model, text = tiny_model("mistral"), tokens(160, rows=4)
    with attach(model, "recency", None, memory="110kB", protect_prompt=True) as cache:
        greedy(model, cache, text[:, :120])
        greedy(model, cache, text)
        assert 4 * 100_000 < cache.nbytes <= 4 * 110_000
        cache.batch_select_indices([0])
        assert cache.nbytes <= 110_000


@pytest.mark.parametrize(
    ("policy", "settings", "message"),
    [
        ("random", {"bits": 3}, "bits must be 16"),
        ("random", {"bits": 4.0}, "bits must be 16"),
        ("snapkv", {"bits": 4}, "work only at 16"),
        ("random", {"budget": None, "memory": 9000, "protect_prompt": 500}, "lower protect_prompt"),
        ("random", {"memory": "6MB"}, "Give one of them"),
        ("random", {"budget": None, "memory": 1000}, "13 slots take 6,"),
        ("random", {"budget": None, "memory": "6,000,000"}, "a size such as 6MB"),
        ("random", {"budget": None, "memory": -1}, "a size such as 6MB"),
    ],
)
def test_refusals(model, policy, settings, message):
    with pytest.raises(kvpop.KvpopError, match=message), attach(model, policy, **settings):
        pass
