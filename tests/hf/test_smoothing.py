"""Rounding keys that have a large bias or a few large channels."""

import pytest
import torch
from support import WINDOW, assert_close, attach, feed, tokens

from kvpop.hf.probe import needs_smoothing
from kvpop.hf.tiny import FAMILIES, tiny_model

DIM = 64
SLOWEST_PAIR = [DIM // 2 - 1, DIM - 1]


def qwen2(flaw=None, **overrides):
    """No `flaw` changes a dense logit."""
    model = tiny_model("qwen2", head_dim=DIM, **overrides)
    for layer in model.model.layers:
        queries = layer.self_attn.q_proj.weight.data.view(4, DIM, -1)
        keys = layer.self_attn.k_proj.weight.data.view(2, DIM, -1)
        bias = layer.self_attn.k_proj.bias.data.view(2, DIM)
        queries[:, [*SLOWEST_PAIR, 0, DIM // 2]] = 0
        if flaw == "slow bias":
            bias[:, SLOWEST_PAIR] = torch.tensor([624.0, -468.0])
        elif flaw == "fast bias":
            bias[:, [0, DIM // 2]] = torch.tensor([624.0, -468.0])
        elif flaw == "small bias in one head":
            bias[0, SLOWEST_PAIR] = 30
        elif flaw == "channels":
            keys[:, [3, 3 + DIM // 2]] *= 64
            queries[:, [3, 3 + DIM // 2]] /= 64
    return model


def rounding_error(model, sizes, bits=4):
    text = tokens(120)
    found = []
    for width in (16, bits):
        with attach(model, "streaming", 128, bits=width) as cache:
            found.append(feed(model, cache, text, sizes).log_softmax(-1))
    return (found[0].exp() * (found[0] - found[1])).sum(-1).mean()


@pytest.mark.parametrize("flaw", ["slow bias", "fast bias", "small bias in one head", "channels"])
@pytest.mark.parametrize("sizes", [1, 50])
def test_such_keys_round_as_well_as_ordinary_ones(flaw, sizes):
    assert rounding_error(qwen2(flaw), sizes) < 1.5 * rounding_error(qwen2(), sizes)


def test_so_they_do_past_the_trained_length():
    short = {"max_position_embeddings": 48}
    assert rounding_error(qwen2("fast bias", **short), 7) < 1.5 * rounding_error(qwen2(**short), 7)


@pytest.mark.parametrize("family", FAMILIES)
def test_ordinary_keys_are_left_alone(family):
    state = torch.get_rng_state()
    model = tiny_model(family)
    assert not needs_smoothing(model)
    assert torch.equal(state, torch.get_rng_state())


def test_a_saved_cache_keeps_its_smoothing(tmp_path):
    model = qwen2("fast bias")
    text = tokens(90)
    with attach(model, "streaming", bits=4) as cache:
        cache.prefill(text[:, :70])
        cache.save(tmp_path / "cache")
        expected = feed(model, cache, text[:, 70:], WINDOW)
    with attach(model, "streaming") as cache:
        cache.load(tmp_path / "cache")
        assert_close(feed(model, cache, text[:, 70:], WINDOW), expected)


def test_a_compiled_step_smooths_too():
    model = qwen2("fast bias")
    text = tokens(42)
    with attach(model, "streaming", bits=4) as cache, torch.no_grad():
        cache.prefill(text[:, :40])
        expected = feed(model, cache.fork(), text[:, 40:], 1)
        assert_close(
            feed(torch.compile(model, backend="eager", fullgraph=True), cache, text[:, 40:], 1), expected
        )
