"""Models as people load them, and families that kvpop has never been told about."""

import pytest
import torch
from support import assert_close, attach, feed, greedy, tokens, untrained_export
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from kvpop import KvpopError
from kvpop.hf.head import OutputHead
from kvpop.hf.identity import describe
from kvpop.hf.tiny import tiny_config, tiny_model


def assert_dense_when_roomy(model, policy="streaming"):
    expected = greedy(model, None, tokens(40))[1]
    with attach(model, policy, 64) as cache:
        assert_close(greedy(model, cache, tokens(40))[1], expected)


def unlisted(family):
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes += ("num_key_value_heads", "head_dim", "pad_token_id", "bos_token_id", "eos_token_id")
    config = AutoConfig.for_model(family, **{name: getattr(tiny_config("llama"), name) for name in sizes})
    config.initializer_range = 0.15
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("family", ["cohere", "phi", "starcoder2"])
@torch.no_grad()
def test_an_unlisted_family_is_accepted_for_what_it_does(family):
    model = unlisted(family)
    assert_dense_when_roomy(model)
    hidden = model.get_decoder()(tokens(9)).last_hidden_state
    assert_close(OutputHead.of(model).log_probs(hidden), model(tokens(9)).logits.log_softmax(-1))


def test_one_that_norms_its_keys_after_turning_them_is_refused():
    with pytest.raises(KvpopError, match=r"hunyuan_v1_dense, is not supported: positions reach"):
        attach(unlisted("hunyuan_v1_dense"), "streaming").__enter__()


def test_a_window_that_the_family_ignores_is_ignored():
    model = tiny_model("llama", sliding_window=8)
    with attach(model, "streaming", 64) as cache:
        logits = feed(model, cache, tokens(40), 20)
    assert_close(logits, model(tokens(40)).logits)


def in_four_bits(model, folder):
    pytest.importorskip("bitsandbytes")
    model.save_pretrained(folder)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


def test_a_model_in_four_bits_takes_the_scorers_of_its_own_base(model, trained, tmp_path):
    own, other = in_four_bits(model, tmp_path / "own"), in_four_bits(tiny_model(seed=1), tmp_path / "other")
    before = describe(own).fingerprint
    with attach(own, trained["mlp"]) as cache:
        assert greedy(own, cache, tokens(40))[1].isfinite().all()
    assert before == describe(own).fingerprint != describe(other).fingerprint
    with pytest.raises(KvpopError, match="allow_other_weights"):
        attach(other, trained["mlp"]).__enter__()
    other.get_input_embeddings().load_state_dict(own.get_input_embeddings().state_dict())
    with pytest.raises(KvpopError, match="weights differ"):
        attach(other, trained["mlp"]).__enter__()
    with attach(own, "streaming") as cache:
        cache.prefill(tokens(9))
        cache.save(tmp_path / "cache")
    with attach(in_four_bits(model, tmp_path / "again"), "streaming") as cache:
        cache.load(tmp_path / "cache")
        assert cache.get_seq_length() == 9


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_layer_on_disk(family, tmp_path):
    plain = tiny_model(family)
    plain.save_pretrained(tmp_path / "model")
    places = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"], "cpu"
    )
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model",
        device_map=places | {"model.layers.1": "disk"},
        offload_folder=tmp_path / "offload",
    )
    assert_dense_when_roomy(model, untrained_export(plain, "mlp", tmp_path / "scorers"))


def test_a_compiled_model(model):
    assert_dense_when_roomy(torch.compile(model, backend="eager"))


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_learned_prompts_are_refused(model, kind):
    peft = pytest.importorskip("peft")
    tuned = peft.get_peft_model(model, getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=4))
    with pytest.raises(KvpopError, match="Prompt and prefix tuning"):
        attach(tuned, "streaming").__enter__()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_attentions": True}, "never holds attention weights"),
        ({"cache_implementation": "quantized"}, "bits=4"),
        ({"pixel_values": torch.zeros(1)}, "only text"),
    ],
)
def test_calls_that_would_be_wrong_are_refused_before_a_token_is_read(model, options, message):
    with attach(model, "streaming") as cache:
        with pytest.raises(KvpopError, match=message):
            greedy(model, cache, tokens(40), prefill_chunk_size=8, **options)
        with pytest.raises(KvpopError, match=message):
            model(tokens(40), **options, **cache.as_argument())
        assert cache.get_seq_length() == 0


def test_the_text_of_a_hybrid_that_also_reads_images():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
    config = AutoConfig.for_model(
        "qwen3_5", text_config=tiny_config("qwen3_5_text").to_dict(), vision_config=vision
    )
    assert_dense_when_roomy(AutoModelForImageTextToText.from_config(config).eval())
