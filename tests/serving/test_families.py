"""Every family in real vLLM, against `kvpop.attach` and against stock vLLM."""

import pytest
import torch
from families import ON_TWO_RANKS, ONLY_BF16, SERVED, VISION, for_vllm, saved_image_model
from serving.harness import (
    assert_same,
    attached_replies,
    attached_scores,
    engine,
    gaps,
    needs_vllm,
    saved_model,
    served_replies,
)
from support import BUDGET, WINDOW, tokens, untrained_export
from transformers import AutoConfig, AutoModelForCausalLM

import kvpop
from kvpop import KvpopError
from kvpop.hf.tiny import FAMILIES, tiny_config, tiny_tokenizer
from kvpop.serving.configs import text_architectures
from kvpop.serving.support import OWN_CLASSES

pytestmark = needs_vllm
STEPS = 12
PROMPTS = [tokens(length, seed)[0].tolist() for seed, length in enumerate((1, 130, 33, 9, 70))]
ROOMY = {"policy": "streaming", "budget": 160}
EXACT = [family for family in SERVED if family not in ONLY_BF16]


def learned(model, folder, kind="mlp", **settings):
    """Scorers that read the layers' input too, and that the server must match to the checkpoint's weights."""
    export = untrained_export(model, kind, folder / "scorers", hidden_state=True)
    return {"policy": str(export), "budget": BUDGET, "window": WINDOW, **settings}


def served(folder, settings, steps=STEPS, **arguments):
    with engine(folder, settings, **arguments) as llm:
        return served_replies(llm, PROMPTS, steps)[0]


@pytest.mark.parametrize("family", EXACT)
def test_a_family_equals_attach_under_eviction_and_stock_vllm_without(family, tmp_path):
    model, folder = saved_model(family, tmp_path / "model")
    stock = served(folder, None)
    assert_same(served(folder, ROOMY), stock)

    settings = learned(model, tmp_path)
    evicting = served(folder, settings)
    assert_same(evicting, attached_replies(model, settings, PROMPTS, STEPS))
    assert evicting[1][0] != stock[1][0] or evicting[1][1] != pytest.approx(stock[1][1], abs=0.01)

    rounded = settings | {"bits": 4}
    replies = served(folder, rounded)
    scores = attached_scores(model, rounded, PROMPTS, replies)
    assert scores.argmax(-1).tolist() == [reply for reply, _ in replies]
    # Now and then a number on the edge between two levels goes the other way.
    unrounded = attached_scores(model, settings, PROMPTS, replies)
    assert gaps(replies, scores).mean() < gaps(replies, unrounded).mean() / 5


@pytest.mark.parametrize("family", ONLY_BF16)
def test_in_bf16_a_family_is_as_near_to_attach_as_stock_vllm_is_to_transformers(family, tmp_path):
    model, folder = saved_model(family, tmp_path / "model")

    def gap(settings, reference):
        replies = served(folder, settings, steps=40, dtype="bfloat16")
        return float(gaps(replies, attached_scores(model, reference, PROMPTS, replies)).mean())

    # Learned scorers would part on near ties, which bf16 makes. This rule evicts the same tokens in any precision.
    evicting = {"policy": "streaming", "budget": BUDGET, "window": WINDOW}
    stock = gap(None, ROOMY | {"budget": 200})
    found = {
        "roomy": gap(ROOMY | {"budget": 200}, ROOMY | {"budget": 200}),
        "evicting": gap(evicting, evicting),
    }
    settings = learned(model, tmp_path)
    others = {
        "learned": gap(settings, settings),
        "4 bits": gap(settings | {"bits": 4}, settings | {"bits": 4}),
    }
    unevicted = gap(evicting, ROOMY | {"budget": 200})
    print(f"{family}: stock {stock:.4f}, {found | others}, against no eviction {unevicted:.4f}")
    assert max(found.values()) <= 1.25 * stock
    assert max(others.values()) < unevicted / 2


@pytest.mark.parametrize("family", ON_TWO_RANKS)
def test_a_family_on_two_ranks(family, tmp_path):
    model, folder = saved_model(family, tmp_path / "model")
    settings = learned(model, tmp_path, "mlstm")
    replies = served(folder, settings, tensor_parallel_size=2)
    assert_same(replies, attached_replies(model, settings, PROMPTS, STEPS))


@pytest.mark.parametrize("family", ["gemma4_text", "granitemoehybrid", "smollm3"])
def test_a_compiled_family(family, tmp_path):
    model, folder = saved_model(family, tmp_path / "model")
    settings = learned(model, tmp_path)
    assert_same(
        served(folder, settings, enforce_eager=False), attached_replies(model, settings, PROMPTS, STEPS)
    )


@pytest.mark.parametrize("family", VISION)
def test_a_checkpoint_that_also_reads_images_serves_text(family, tmp_path):
    text = f"{family}_text"
    model, folder = saved_image_model(family, tmp_path / "model", **for_vllm(text))
    settings = learned(model, tmp_path)
    replies = served(str(folder), settings, dtype="bfloat16" if text in ONLY_BF16 else "float32")
    gap = gaps(replies, attached_scores(model, settings, PROMPTS, replies)).mean()
    assert gap < (1e-2 if text in ONLY_BF16 else 1e-4)


@pytest.mark.parametrize("family", ["starcoder2", "cohere", "seed_oss"])
def test_a_dense_family_that_kvpop_does_not_know(family, tmp_path):
    assert family not in FAMILIES
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 128}
    tokens_used = {"vocab_size": 259, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(
        family, intermediate_size=128, initializer_range=0.15, **sizes, **tokens_used
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    settings = learned(model, tmp_path)
    assert_same(served(str(tmp_path / "model"), settings), attached_replies(model, settings, PROMPTS, STEPS))


def allocated_for_a_page(model):
    """vLLM has one allocation for the states of all layers."""
    (pages,) = model.pages.kv_cache
    return pages.untyped_storage().nbytes() / len(pages)


@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text", "granitemoehybrid", "nemotron_h"])
def test_a_request_takes_what_plan_states(family, tmp_path):
    _, folder = saved_model(family, tmp_path / "model")
    sizes = kvpop.plan(folder, policy="streaming", budget=[512], bits=[4], dtype="float32").sizes
    with engine(folder, {"policy": "streaming", "budget": 512, "bits": 4}) as llm:
        (taken,) = llm.apply_model(allocated_for_a_page)
    print(f"{family}: {taken:.0f} bytes, {taken / sizes[-1].nbytes:.3f} of plan's")
    assert 0.9 < taken / sizes[-1].nbytes <= 1.1


def test_a_hybrid_without_prefix_caching_reuses_nothing(tmp_path):
    model, folder = saved_model("granitemoehybrid", tmp_path)
    with engine(folder, ROOMY, enable_prefix_caching=False) as llm:
        served_replies(llm, PROMPTS, STEPS)
        replies, cached = served_replies(llm, PROMPTS, STEPS)
    assert cached == 0
    assert_same(replies, attached_replies(model, ROOMY, PROMPTS, STEPS))


def test_a_family_that_vllm_lacks_is_refused_from_its_config(tmp_path):
    tiny_config("jamba").save_pretrained(tmp_path)
    refused = pytest.raises(KvpopError, match="no code for the recurrent layers")
    with refused, engine(str(tmp_path), ROOMY, skip_tokenizer_init=True):
        pass


def test_vllm_has_its_own_class_for_each_family_that_needs_one():
    from vllm import ModelRegistry

    for family in OWN_CLASSES:
        (name,) = text_architectures(AutoConfig.for_model(family))
        assert "transformers" not in ModelRegistry.models[name].module_name


def test_a_class_that_rotates_otherwise_than_transformers_is_refused(tmp_path, monkeypatch):
    _, folder = saved_model("llama", tmp_path)
    monkeypatch.setattr("kvpop.serving.probe.rope_frequencies", lambda _: [torch.ones(16)] * 2)
    with pytest.raises(KvpopError, match="positions reach"), engine(folder, ROOMY):
        pass
