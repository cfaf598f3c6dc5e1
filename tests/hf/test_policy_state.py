"""A user's policy that remembers, and when the weights' checksum is taken."""

import pytest
import torch
from support import assert_close, attach, feed, held, tokens

import kvpop
from kvpop.digests import digest


class Surprise(kvpop.Policy):
    """Keeps the tokens whose values are furthest from the mean of those before them."""

    def state(self, shape):
        return {"sum": torch.zeros(shape.kv_heads, shape.head_dim)}

    def score(self, tokens):
        values = tokens.values.float()
        if tokens.counts is not None:
            is_real = torch.arange(values.shape[2]) < tokens.counts[:, None]
            values = values * is_real[:, None, :, None]
        sums = tokens.state["sum"][:, :, None] + values.cumsum(2)
        tokens.state["sum"] = sums[:, :, -1]
        return (values - sums / (tokens.positions[..., None] + 1)).norm(dim=-1)


def test_its_state_goes_on_across_calls_forks_and_files(model, tmp_path):
    text = tokens(90)
    with attach(model, Surprise()) as cache:
        whole = cache.fork()
        expected = feed(model, whole, text, 90)
        assert_close(feed(model, cache, text[:, :60], [1, 1, 40, 18]), expected[:, :60])
        cache.save(tmp_path / "cache")
        cache.reset()
        cache.load(tmp_path / "cache")
        assert_close(feed(model, cache, text[:, 60:], 1), expected[:, 60:])
        assert held(cache) == held(whole)
    with attach(model, "streaming") as stateless:
        stateless.prefill(text)
    assert cache.nbytes - stateless.nbytes == 2 * 2 * 16 * 4


def test_a_state_that_is_not_blank_is_refused(model):
    class Primed(Surprise):
        def state(self, shape):
            return {"sum": torch.ones(1)}

    with pytest.raises(kvpop.KvpopError, match="must return zeros"), attach(model, Primed()):
        pass


def test_the_checksum_of_the_weights_is_taken_only_for_a_file(model, monkeypatch, tmp_path):
    read = []
    monkeypatch.setattr("kvpop.hf.identity._all_bits_of", lambda weight: read.append(weight) or b"")
    with attach(model, "streaming") as cache:
        cache.prefill(tokens(10))
        assert not read
        cache.save(tmp_path / "cache")
        cache.load(tmp_path / "cache")
    assert len(read) == len(list(model.parameters()))


def test_a_cache_is_not_saved_under_weights_that_came_after_it(model, tmp_path):
    with attach(model, "streaming") as cache:
        cache.prefill(tokens(10))
    model.model.layers[0].mlp.up_proj.weight.data *= 2
    with pytest.raises(kvpop.KvpopError, match="changed since it was attached"):
        cache.save(tmp_path / "cache")


def test_a_digest_ignores_a_setting_that_is_none_and_nothing_else():
    base = digest("thing", 1, {"size": 3, "parts": {"a": torch.ones(2)}})
    assert base == digest("thing", 1, {"parts": {"new": None, "a": torch.ones(2)}, "size": 3, "later": None})
    others = [
        digest("thing", 2, {"size": 3, "parts": {"a": torch.ones(2)}}),
        digest("other", 1, {"size": 3, "parts": {"a": torch.ones(2)}}),
        digest("thing", 1, {"size": 3, "parts": {"a": torch.ones(1, 2)}}),
        digest("thing", 1, {"size": 3, "parts": {"a": torch.ones(2)}, "later": 0}),
    ]
    assert len({base, *others}) == 5
