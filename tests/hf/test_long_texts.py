"""Past the length that a model was trained on."""

import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import assert_close, attach, feed, held, masked_logits, tokens, visibility

from kvpop.hf.configs import trained_length
from kvpop.hf.spec import model_spec
from kvpop.hf.tiny import FAMILIES, tiny_config, tiny_model
from kvpop.kernels import Rope

PERIOD = 40
RELEASED = Path(__file__).parents[1] / "fixtures" / "long-cache-v1"


def test_no_distance_reaches_the_period_and_none_changes_before_it():
    rope, asked, positions = Rope(torch.ones(1), PERIOD), torch.arange(300)[:, None], torch.arange(300)
    distances = asked % PERIOD + rope.shifts(asked, rope.kinds(asked, positions)) - positions % PERIOD
    true = asked - positions
    assert distances[true >= 0].max() == PERIOD - 1
    exact = (true >= 0) & ((true <= PERIOD // 2) | (asked < PERIOD))
    assert torch.equal(distances[exact], true[exact])
    assert set(distances.diff(dim=0)[true[:-1] >= 0].tolist()) == {0, 1}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_equals_a_pass_with_those_distances(family):
    partial = {"partial_rotary_factor": 0.5} if family == "phi3" else {}
    model, text = tiny_model(family, max_position_embeddings=PERIOD, **partial), tokens(130)
    steps, seen = visibility(model, "random", text)
    expected = masked_logits(model, text, seen, period=PERIOD)
    assert_close(steps, expected)
    with attach(model, "random") as cache:
        assert_close(feed(model, cache, text, [39, 2, 60, 29]), expected)
    unbounded = masked_logits(model, text, seen)
    assert_close(steps[:, :PERIOD], unbounded[:, :PERIOD])
    uses_rope = any(layer.uses_rope for layer in model_spec(model.config).layers)
    assert ((steps - unbounded).abs().max() > 0.05) == uses_rope


def test_packed_slots_too():
    model, text = tiny_model(max_position_embeddings=PERIOD), tokens(130)
    _, seen = visibility(model, "random", text)
    rounded, plain = (masked_logits(model, text, seen, period=PERIOD, bits=bits) for bits in (4, 16))
    for sizes in (1, 50):
        with attach(model, "random", bits=4) as cache:
            assert (feed(model, cache, text, sizes) - rounded).abs().mean() < (
                plain - rounded
            ).abs().mean() / 5


@pytest.mark.parametrize("name", ["h2o:interval=5", "snapkv:interval=5"])
def test_a_baseline_that_reads_attention_does_not_depend_on_chunks(name):
    model, text = tiny_model(max_position_embeddings=PERIOD), tokens(130)
    steps, seen = visibility(model, name, text)
    assert_close(steps, masked_logits(model, text, seen, period=PERIOD))
    with attach(model, name) as cache:
        assert_close(feed(model, cache, text, 57), steps)


def test_rows_of_a_padded_batch_wrap_each_at_its_own_position():
    model, text = tiny_model(max_position_embeddings=PERIOD), tokens(100, rows=2)
    mask = torch.arange(100) >= torch.tensor([[0], [33]])
    with attach(model, "random") as cache:
        together = cache.prefill(text, mask, 30)
        cache.reset()
        assert_close(together[1:], cache.prefill(text[1:, 33:]))


def test_a_billion_tokens_in_the_logits_are_those_of_the_third_period():
    model, text, logits = tiny_model(max_position_embeddings=PERIOD), tokens(200), []
    for skipped in (0, 1_000_000_000):
        with attach(model, "streaming", bits=4) as cache:
            cache.prefill(text[:, : 2 * PERIOD])
            sequences = cache._session.sequences
            sequences.rows.lengths.add_(skipped)
            positions = sequences.engines[0].pool.view("positions")
            positions += skipped * (positions >= 4)
            logits.append(feed(model, cache, text[:, 2 * PERIOD :], [1, 1, 118]))
    assert_close(*logits)


@pytest.mark.parametrize(
    "kind", [{"rope_type": "yarn", "original_max_position_embeddings": 32}, {"rope_type": "linear"}]
)
def test_scaling_lengthens_a_model_whose_config_does_not_say_so(kind):
    rope = kind | {"factor": 4.0, "rope_theta": 1e4}
    assert trained_length(tiny_config("qwen2", max_position_embeddings=32, rope_parameters=rope)) == 128


@pytest.mark.parametrize("case", ["random", "snapkv"])
def test_a_released_cache_past_the_period_loads_with_the_keys_of_today(case, tmp_path):
    writer = runpy.run_path(str(RELEASED / "write.py"))
    model, block = writer["attached"](case)
    with attach(model, "streaming", 100) as cache:
        cache.prefill(writer["TEXT"])
        cache.save(tmp_path / "all")
    with block as cache:
        cache.prefill(writer["TEXT"])
        cache.save(tmp_path / "fresh")
        fresh = held(cache)
        cache.load(RELEASED / f"{case}.safetensors")
        cache.save(tmp_path / "old")
        assert case != "random" or held(cache) == fresh
    every, fresh, old = (load_file(tmp_path / name) for name in ("all", "fresh", "old"))
    for head in range(2):
        keys, positions = (every[f"layers.0.{name}"][0, 0].chunk(2)[head] for name in ("keys", "positions"))
        own_keys, own = (old[f"layers.0.{name}"][0, 0].chunk(2)[head] for name in ("keys", "positions"))
        assert_close(own_keys[own >= 0], keys[(own[own >= 0, None] == positions).byte().argmax(1)])
    if case == "snapkv":
        assert_close(old["memory.queries"], fresh["memory.queries"])
