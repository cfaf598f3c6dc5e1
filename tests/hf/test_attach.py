"""Which models and policies attach, and that a model comes back unchanged."""

import pytest
import torch
from support import (
    BUDGET,
    assert_close,
    attach,
    feed,
    greedy,
    held,
    masked_logits,
    tokens,
    untrained_export,
    visibility,
)
from transformers import AutoConfig, AutoModelForCausalLM

import kvpop
from kvpop import KvpopError
from kvpop.hf.configs import shape_of
from kvpop.hf.identity import describe
from kvpop.hf.models import load_config
from kvpop.hf.spec import model_spec
from kvpop.hf.tiny import FAMILIES, tiny_config, tiny_model

SLIDING_QWEN = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
MODELS = [*((family, {}) for family in FAMILIES), ("qwen3", SLIDING_QWEN), ("phi3", {"sliding_window": 5})]


@pytest.mark.parametrize(
    ("family", "overrides", "kind"),
    [
        *((*model, "mlp") for model in MODELS),
        *((*model, kind) for model in MODELS[:6] + MODELS[-2:] for kind in ("mlstm", "random")),
    ],
)
def test_families_match_the_reference(family, overrides, kind, tmp_path):
    model = tiny_model(family, **overrides)
    policy = kind if kind == "random" else untrained_export(model, kind, tmp_path)
    prompts = tokens(60, rows=2)
    prompts[1, :15] = 0
    with attach(model, policy) as cache:
        output, logits = greedy(model, cache, prompts, 60, attention_mask=(prompts != 0).long())
    text = output[1:, 15:]
    stepwise, seen = visibility(model, policy, text)
    expected = masked_logits(model, text, seen)
    assert_close(logits[1:], expected[:, 44:-1])
    assert_close(stepwise, expected)
    with attach(model, policy) as cache:
        assert_close(feed(model, cache, text, [50, 3, 52]), expected)
    for layer, sliding_window in zip(seen, shape_of(model.config).sliding_windows, strict=True):
        assert (layer[:, -1].sum(-1) == min(BUDGET, sliding_window or BUDGET)).all()
        assert sliding_window is None or not layer.tril(-sliding_window).any()


@pytest.mark.parametrize(("family", "overrides"), MODELS)
@torch.no_grad()
def test_without_eviction_each_family_is_itself(family, overrides):
    model, text = tiny_model(family, **overrides), tokens(130)
    expected = model(text).logits
    with attach(model, "random", 130) as cache:
        assert_close(feed(model, cache, text, [100, *[1] * 30]), expected)


def test_the_text_model_inside_a_multimodal_gemma3():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "gemma3", text_config=tiny_config("gemma3_text").to_dict(), vision_config=vision
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    prompts = tokens(60, rows=2)
    prompts[1, :15] = 0
    _, expected = greedy(model, None, prompts, attention_mask=(prompts != 0).long())
    with attach(model, "random", 100) as cache:
        assert_close(greedy(model, cache, prompts, attention_mask=(prompts != 0).long())[1], expected)
        assert len(held(cache)[1][1][0]) == 45 + 11
        other = tokens(90, seed=1)
        found = greedy(model, cache, other, 4)[1]
    assert_close(found, greedy(model, None, other, 4)[1])


def test_an_adapter_of_the_users_own_makes_another_model(model, trained):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    with pytest.raises(KvpopError, match="allow_other_weights"), attach(adapted, trained["mlp"]):
        pass
    with attach(adapted, trained["mlp"], allow_other_weights=True) as cache:
        greedy(adapted, cache, tokens(40))
        assert cache.peak_slots == [32]


def test_rope_that_changes_with_length_is_refused_before_it_changes():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = tiny_model("phi3", rope_parameters=rope)
    with attach(model, "streaming") as cache:
        with pytest.raises(KvpopError, match=r"after 64 tokens.*short_factor"):
            greedy(model, cache, tokens(60))
        assert cache.get_seq_length() == 0
        greedy(model, cache, tokens(50))


@torch.no_grad()
def test_a_call_without_the_cache_fails_and_the_model_comes_back(model, policy):
    before = model(tokens(50)).logits, model.config._attn_implementation, set(vars(model))
    with pytest.raises(KvpopError, match="without its cache"), attach(model, policy) as cache:
        with pytest.raises(KvpopError, match="without its cache"):
            model.generate(tokens(5), max_new_tokens=1)
        cache.prefill(tokens(50))
        model(tokens(5))
    assert torch.equal(model(tokens(50)).logits, before[0])
    assert (model.config._attn_implementation, set(vars(model))) == before[1:]
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())
    with pytest.raises(KvpopError, match=r"inside its kvpop\.attach block"):
        model(tokens(5), **cache.as_argument())
    with attach(model, policy), pytest.raises(KvpopError, match=r"inside its kvpop\.attach block"):
        model(tokens(5), **cache.as_argument())


def test_an_interrupted_call_asks_for_a_reset(model):
    def interrupt(*_):
        raise KeyboardInterrupt

    with attach(model, "streaming") as cache:
        cache.prefill(tokens(5))
        with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            cache.prefill(tokens(5))
        with pytest.raises(KvpopError, match=r"half-way.*reset"):
            cache.prefill(tokens(5))
        cache.reset()
        cache.prefill(tokens(5))


def test_attaching_twice_is_refused(model):
    with attach(model, "streaming") as cache:
        with pytest.raises(KvpopError, match="already attached"), attach(model, "random"):
            pass
        assert cache.prefill(tokens(50)).isfinite().all()


def test_scorers_of_another_model_are_refused(trained):
    other = tiny_model(seed=1)
    other.config.name_or_path = "someone/fine-tune"
    with pytest.raises(KvpopError, match=r"tiny:llama.*someone/fine-tune.*allow_other_weights"):
        attach(other, trained["mlp"]).__enter__()
    with attach(other, trained["mlp"], allow_other_weights=True) as cache:
        assert cache.prefill(tokens(50)).isfinite().all()
    with pytest.raises(KvpopError, match=r"2 layers.*3 layers"):
        attach(tiny_model(num_hidden_layers=3), trained["mlp"], allow_other_weights=True).__enter__()


def test_the_fingerprint_survives_a_cast_but_not_a_nudge(model):
    fingerprint = describe(model).fingerprint
    assert {describe(tiny_model(dtype=d)).fingerprint for d in (torch.bfloat16, torch.float16)} == {
        fingerprint
    }
    model.model.layers[1].mlp.up_proj.weight.data += 1e-3
    assert describe(model).fingerprint != fingerprint


@pytest.mark.parametrize("family", ["deepseek_v3", "mamba", "zamba2", "gpt2", "llama4_text"])
def test_unsupported_models_are_refused_by_name_from_their_config(family, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(KvpopError, match=f"{family}.*not supported"):
        load_config(str(tmp_path))


@pytest.mark.parametrize(
    ("policy", "settings", "message"),
    [
        ("randon", {"budget": 64}, "Unknown policy 'randon'.*random, streaming, recency"),
        (kvpop.Policy, {"budget": 64}, "an instance of kvpop.Policy"),
        ("random", {}, "no budget of its own"),
        ("random", {"budget": 36}, r"36 is not above sinks \+ window \(4 \+ 32\)"),
        ("random", {"budget": 0.25}, "budget must be a whole number"),
        ("random", {"budget": 64, "window": 0}, "window must be"),
        ("random", {"budget": 64, "protect_prompt": 33}, "33 tokens does not fit"),
        ("random", {"budget": 64, "protect_prompt": "yes"}, "protect_prompt must be"),
    ],
)
def test_bad_settings(model, policy, settings, message):
    with pytest.raises(KvpopError, match=message):
        kvpop.attach(model, policy, **settings).__enter__()


def test_an_export_brings_its_defaults_and_its_shortest_window(model, trained):
    with kvpop.attach(model, trained["mlstm"]) as cache:
        cache.prefill(tokens(99))
        assert cache.positions(0).shape == (1, 2, BUDGET)
    with pytest.raises(KvpopError, match="window of at least 8"):
        kvpop.attach(model, trained["mlstm"], window=7).__enter__()


@pytest.mark.parametrize(("name", "kept"), [("streaming", 4), ("recency", 20), ("random", 20)])
def test_baselines_protect_the_prompt_by_their_own_default(model, name, kept):
    with kvpop.attach(model, name, 40, window=8) as cache:
        feed(model, cache, tokens(400), [20, 380])
    for head in held(cache)[0][0]:
        assert head[:kept] == list(range(kept)) and head[kept] > 100
        assert name == "random" or head[kept:] == list(range(360 + kept, 400))


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        (
            "gemma4_text",
            {"per_layer_config": {0: {"num_attention_heads": 4}}},
            "differ in num_attention_heads",
        ),
        ("gemma4_text", {"num_kv_shared_layers": 28}, "borrow keys and values that none"),
    ],
)
def test_layers_that_kvpop_cannot_hold_are_named(family, settings, reason):
    pytest.importorskip(f"transformers.models.{family.removesuffix('_text')}")
    with pytest.raises(KvpopError, match=reason):
        model_spec(AutoConfig.for_model(family, **settings))
