"""Models whose linear layers keep a state of their own."""

import pytest
import torch
from support import assert_close, attach, feed, greedy, tokens

import kvpop
from kvpop.hf.tiny import tiny_model


@pytest.fixture(params=["qwen3_next", "qwen3_5_text"])
def model(request):
    return tiny_model(request.param)


@torch.no_grad()
def test_padding_anywhere_leaves_the_state_alone(model):
    text = tokens(50, rows=2)
    mask = torch.ones_like(text)
    mask[0, :7], mask[1, 20:26], mask[0, 30] = 0, 0, 0
    with attach(model, "streaming", 64) as cache:
        for columns in torch.arange(50).split([22, 8, 1, 19]):
            logits = model(text[:, columns], attention_mask=mask[:, columns], **cache.as_argument()).logits
    for row in range(2):
        assert_close(logits[row], model(text[row, mask[row] > 0][None]).logits[0, -19:])


def test_the_state_is_forked_saved_and_reordered(model, tmp_path):
    text = tokens(60)
    with attach(model, "random") as cache:
        expected = feed(model, cache, text, 60)[:, 40:]
        cache.reset()
        cache.prefill(text[:, :40])
        cache.save(tmp_path / "cache")
        assert_close(feed(model, cache.fork(), text[:, 40:], 3), expected)
        assert_close(feed(model, cache, text[:, 40:], 1), expected)
        cache.load(tmp_path / "cache")
        assert_close(feed(model, cache, text[:, 40:], 20), expected)
    beams = greedy(model, None, text, num_beams=3)[0]
    with attach(model, "streaming", 80) as cache:
        assert torch.equal(greedy(model, cache, text, num_beams=3)[0], beams)


def test_memory_counts_the_state(model):
    with kvpop.attach(model, "streaming", memory=60_000, bits=16) as cache:
        cache.prefill(tokens(5))
        slot = 2 * 2 * (2 * 16 * 4 + 12)
        assert 60_000 - 2 * slot <= cache.nbytes <= 60_000
        assert cache.nbytes - slot * cache.positions(0).shape[-1] >= 2 * (128 * 4 + 4 * 16 * 16) * 4
