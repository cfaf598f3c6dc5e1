"""What `attach` does with the settings that it is not given."""

import json

import pytest
import torch
from support import WINDOW, assert_close, budget_of, feed, greedy, tokens, untrained_export
from transformers import CompileConfig, GenerationMixin

import kvpop
from kvpop.hf.configs import shape_of
from kvpop.hf.generation import WORTH_COMPILING
from kvpop.loading import load_policy

UNEVEN = [[1, 4], [3, 2]]


@pytest.mark.parametrize(
    ("policy", "settings", "bits"),
    [
        ("streaming", {"budget": 64}, 16),
        ("streaming", {"memory": "60kB"}, 4),
        ("random", {"memory": "60kB"}, 4),
        ("streaming", {"memory": "60kB", "bits": 16}, 16),
        ("snapkv", {"memory": "60kB"}, 16),
        ("random:interval=4", {"memory": "60kB"}, 16),
    ],
)
def test_a_budget_has_16_bits_and_memory_those_that_keep_most(model, policy, settings, bits):
    assert budget_of(policy, shape_of(model.config), **settings).bits == bits


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_pretrained_takes_an_eighth_of_dense_at_its_training_length(dtype):
    shape = load_policy("pretrained").export.config.backbone.shape
    eighth = shape.dense_bytes(4096, dtype.itemsize) // 8
    assert budget_of("pretrained", shape, dtype) == budget_of(
        "pretrained", shape, dtype, memory=eighth, bits=4
    )
    assert budget_of("pretrained", shape, dtype, budget=256).bits == 16


def test_an_export_takes_the_size_that_it_records(model, tmp_path):
    folder = untrained_export(model, "mlp", tmp_path / "scorers")
    shape = shape_of(model.config)
    assert (budget_of(folder, shape).slots, budget_of(folder, shape).bits) == (32, 16)
    config = json.loads((folder / "config.json").read_text())
    config["budget"]["bits"] = 8
    (folder / "config.json").write_text(json.dumps(config))
    assert budget_of(folder, shape).bits == 8
    assert budget_of(folder, shape, budget=40).bits == 16


def test_an_unknown_setting_is_named(model):
    with (
        pytest.raises(kvpop.KvpopError, match=r"'windw'.*window"),
        kvpop.attach(model, "random", 64, windw=8),
    ):
        pass


def test_a_loaded_cache_takes_from_its_file_what_attach_was_not_given(model, trained, tmp_path):
    text = tokens(100)
    saved = {"budget": 50, "bits": 8, "sinks": 2, "window": 12, "protect_prompt": 9, "allocation": UNEVEN}
    with kvpop.attach(model, trained["mlp"], **saved) as cache:
        cache.prefill(text[:, :80])
        cache.save(tmp_path / "cache")
        expected = feed(model, cache, text[:, 80:], 7)
    with kvpop.attach(model, trained["mlp"]) as cache:
        fresh = feed(model, cache, text, 100)
        cache.load(tmp_path / "cache")
        assert_close(feed(model, cache.fork(), text[:, 80:], 7), expected)
        cache.reset()
        assert torch.equal(feed(model, cache, text, 100), fresh)
    for name, other in {"budget": 51, "bits": 4, "window": 13, "allocation": "even"}.items():
        with (
            kvpop.attach(model, trained["mlp"], **{name: other}) as cache,
            pytest.raises(kvpop.KvpopError, match=name),
        ):
            cache.load(tmp_path / "cache")


def test_a_loaded_cache_draws_with_the_seed_of_its_file(model, tmp_path):
    text = tokens(100)
    settings = {"budget": 30, "window": WINDOW, "protect_prompt": False}
    with kvpop.attach(model, "random", seed=3, **settings) as cache:
        cache.prefill(text[:, :50])
        cache.save(tmp_path / "cache")
        expected = feed(model, cache, text[:, 50:], 50)
    with kvpop.attach(model, "random", **settings) as cache:
        cache.load(tmp_path / "cache")
        assert_close(feed(model, cache, text[:, 50:], 50), expected)
    with (
        kvpop.attach(model, "random", seed=0, **settings) as cache,
        pytest.raises(kvpop.KvpopError, match="seed=3"),
    ):
        cache.load(tmp_path / "cache")


def test_reset_reuses_the_pages_and_leaves_nothing_in_them(model, policy):
    def addresses(cache):
        return [tensor.data_ptr() for tensor in cache._session.sequences._tensors]

    with kvpop.attach(model, policy, 32, window=WINDOW, protect_prompt=False) as cache:
        expected = greedy(model, cache, tokens(5, seed=1))[1], cache.positions(0)
        held = cache._session.sequences
        before = addresses(cache)
        cache.reset()
        greedy(model, cache, tokens(70))
        cache.reset()
        assert cache.nbytes == 0
        found = greedy(model, cache, tokens(5, seed=1))[1], cache.positions(0)
        assert all(map(torch.equal, found, expected))
        assert cache._session.sequences is held and addresses(cache) == before


@pytest.mark.parametrize(
    ("options", "compiles"),
    [
        ({"max_new_tokens": WORTH_COMPILING - 1}, False),
        ({"max_new_tokens": WORTH_COMPILING}, True),
        ({"max_length": WORTH_COMPILING + 5}, True),
        ({"max_new_tokens": 4, "disable_compile": False}, True),
        ({"max_new_tokens": 4, "compile_config": CompileConfig()}, True),
        ({"max_new_tokens": WORTH_COMPILING, "disable_compile": True}, False),
    ],
)
def test_only_a_long_reply_is_compiled_unasked(model, monkeypatch, options, compiles):
    asked = []

    def criteria(self, model_kwargs, generation_config):
        asked.append(not generation_config.disable_compile)
        return False

    monkeypatch.setattr(GenerationMixin, "_valid_auto_compile_criteria", criteria)
    with kvpop.attach(model, "streaming", 64) as cache:
        model.generate(tokens(5), eos_token_id=list(range(259)), **options, **cache.as_argument())
    assert set(asked) == {compiles}
