"""Models whose linear layers keep a state of their own."""

import accelerate
import pytest
import torch
from support import assert_close, attach, feed, greedy, tokens

import kvpop
from kvpop.hf.spec import model_spec, rope_frequencies
from kvpop.hf.tiny import tiny_model

# The numbers that one linear layer keeps: its convolution's inputs, and its memory.
STATES = {
    "qwen3_next": 128 * 4 + 4 * 16 * 16,
    "qwen3_5_text": 128 * 4 + 4 * 16 * 16,
    "granitemoehybrid": 160 * 4 + 8 * 16 * 16,
    "nemotron_h": 192 * 4 + 8 * 16 * 16,
    "jamba": 128 * 4 + 128 * 16,
    "falcon_h1": 160 * 4 + 8 * 16 * 16,
}


@pytest.fixture(params=STATES)
def model(request):
    return tiny_model(request.param)


@torch.no_grad()
def assert_any_chunks_give_the_dense_logits(model):
    text = tokens(90, rows=2)
    expected = model(text).logits
    for sizes in ([1, 2, 40, 1, 3, 43], [35, 55]):
        with attach(model, "streaming", 96) as cache:
            assert_close(feed(model, cache, text, sizes), expected)
    assert torch.equal(model(text).logits, expected)


def test_a_chunk_goes_on_from_the_state(model):
    assert_any_chunks_give_the_dense_logits(model)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granitemoehybrid", {"position_embedding_type": "rope", "num_local_experts": 0}),
        ("granitemoehybrid", {"position_embedding_type": "rope", "layer_types": ["full_attention"] * 4}),
        ("falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "mamba_n_groups": 2}),
    ],
)
def test_so_it_does_in_a_familys_other_forms(family, settings):
    assert_any_chunks_give_the_dense_logits(tiny_model(family, **settings))


def test_so_it_does_with_a_mamba_block_offloaded():
    model = tiny_model("jamba")
    accelerate.cpu_offload(model.model.layers[2], torch.device("cpu"))
    assert_any_chunks_give_the_dense_logits(model)


@pytest.mark.parametrize(
    ("family", "attending", "linear", "uses_rope"),
    [
        ("qwen3_next", [1, 3], (0, 2), True),
        ("granitemoehybrid", [1, 3], (0, 2), False),
        ("nemotron_h", [1, 4], (0, 3), False),
        ("jamba", [1, 3], (0, 2), False),
        ("falcon_h1", [0, 1], (0, 1), True),
    ],
)
def test_the_config_alone_gives_layers_and_frequencies(family, attending, linear, uses_rope):
    model = tiny_model(family)
    spec, frequencies = model_spec(model.config), rope_frequencies(model.config)
    assert [layer.index for layer in spec.layers] == attending and spec.linear_layers == linear
    assert [layer.uses_rope for layer in spec.layers] == [uses_rope] * 2
    own = model.model.rotary_emb.inv_freq if uses_rope else torch.zeros(8)
    assert torch.equal(torch.stack(frequencies), own.expand(2, -1))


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


@torch.no_grad()
def test_a_later_turn_builds_on_the_state(model):
    with attach(model, "streaming", 100) as cache:
        reply, _ = greedy(model, cache, tokens(30), 4, prefill_chunk_size=13)
        output, logits = greedy(model, cache, torch.cat([reply, tokens(9, seed=1)], 1), 4)
    assert_close(logits, model(output).logits[:, -5:-1])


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
        assert cache.nbytes - slot * cache.positions(0).shape[-1] >= 2 * STATES[model.config.model_type] * 4
