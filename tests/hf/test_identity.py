"""What was made with one model or policy is not taken for another's."""

import copy
import logging
import pickle

import peft
import pytest
import torch
from safetensors.torch import load_file
from support import attach, tokens, untrained_export
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import kvpop
from kvpop.errors import KvpopError
from kvpop.eval.query_statistics import measure_queries
from kvpop.hf.identity import describe
from kvpop.hf.models import usual_dtype
from kvpop.hf.tiny import tiny_model

THETA = {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}


def edited(name, edit):
    model = tiny_model()
    edit(model.get_parameter(name).data)
    return model


def swap_two_rows(weight):
    weight[[-1, -2]] = weight[[-2, -1]]


OTHERS = {
    "one row doubled": lambda: edited("model.embed_tokens.weight", lambda w: w[-1].mul_(2)),
    "one weight": lambda: edited("model.layers.1.mlp.up_proj.weight", lambda w: w[-1, -1].mul_(1.001)),
    "two rows swapped": lambda: edited("lm_head.weight", swap_two_rows),
    "last norm": lambda: edited("model.norm.weight", lambda w: w.mul_(2)),
    "epsilon": lambda: tiny_model(rms_norm_eps=1e-2),
    "rope": lambda: tiny_model(**THETA),
}


def save(path, model, policy="streaming"):
    with attach(model, policy) as cache:
        cache.prefill(tokens(50))
        cache.save(path)
    return path


def load(path, model, policy="streaming"):
    with attach(model, policy) as cache:
        cache.load(path)
        return cache.get_seq_length()


@pytest.mark.parametrize("other", OTHERS)
def test_a_cache_and_results_are_tied_to_every_bit_of_the_model(other, tmp_path):
    assert describe(OTHERS[other]()).digest != describe(tiny_model()).digest
    with pytest.raises(KvpopError, match="was saved from"):
        load(save(tmp_path / "cache", tiny_model()), OTHERS[other]())


def test_its_name_and_bookkeeping_are_no_part_of_a_model(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    again = type(tiny_model()).from_pretrained(tmp_path, use_cache=False)
    assert describe(again).digest == describe(tiny_model()).digest
    assert load(save(tmp_path / "cache", tiny_model()), again) == 50


def test_a_cache_is_tied_to_the_adapter_that_filled_it(tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj"], init_lora_weights=False)
    model, path = peft.get_peft_model(tiny_model(), config), tmp_path / "cache"
    model.add_adapter("other", copy.deepcopy(config))
    with attach(model, "streaming") as cache:
        cache.prefill(tokens(50))
        model.set_adapter("other")
        cache.save(path)
        with pytest.raises(KvpopError, match="another adapter"):
            cache.load(path)
    model.set_adapter("default")
    assert load(path, model) == 50
    with model.disable_adapter(), pytest.raises(KvpopError, match="another adapter"):
        load(path, model)


class Holding(kvpop.Policy):
    def __init__(self, argument):
        self._argument, self.log = argument, logging.getLogger("tests")

    def score(self, tokens):
        return tokens.positions


def linear(value):
    layer = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.constant_(layer.weight, value)
    return layer


@pytest.mark.parametrize("make", [float, torch.tensor, linear, lambda x: {"a": [x]}, lambda x: lambda: x])
def test_a_cache_is_tied_to_a_policys_arguments(make, tmp_path):
    path = save(tmp_path / "cache", tiny_model(), Holding(make(1.0)))
    assert load(path, tiny_model(), Holding(make(1.0))) == 50
    with pytest.raises(KvpopError, match="policy arguments"):
        load(path, tiny_model(), Holding(make(2.0)))


@pytest.fixture(params=["scorers", "calibration"])
def learned(request, tmp_path):
    if request.param == "scorers":
        return untrained_export(tiny_model(), "mlp", tmp_path / "scorers")
    measure_queries(tiny_model(), tokens(20)).save(tmp_path / "queries")
    return f"triattention:calibration={tmp_path / 'queries'}"


def test_what_was_learned_survives_a_cast_but_no_scaling_or_other_rope(learned):
    for dtype in (torch.bfloat16, torch.float16):
        with attach(tiny_model(dtype=dtype), learned) as cache:
            assert cache.prefill(tokens(50)).isfinite().all()
    scaled = edited("model.layers.1.self_attn.k_proj.weight", lambda w: w.mul_(1.5))
    for model, cause in ((scaled, "weights differ"), (tiny_model(**THETA), "rope_parameters was")):
        with pytest.raises(KvpopError, match=cause):
            attach(model, learned).__enter__()


def test_queries_measured_in_bf16_are_those_of_fp32():
    exact, rounded = (
        measure_queries(tiny_model(dtype=d), tokens(300)) for d in (torch.float32, torch.bfloat16)
    )
    assert (exact.mean - rounded.mean).norm() < 0.03 * exact.mean.norm()


def test_numbers_that_changed_on_disk_are_refused(tmp_path):
    export = untrained_export(tiny_model(), "mlp", tmp_path / "scorers")
    for path in (save(tmp_path / "cache", tiny_model(), export), export / "scorers.safetensors"):
        content = path.read_bytes()
        path.write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
        assert load_file(path)
        with pytest.raises(KvpopError, match=f"{path.name} is damaged"):
            load(tmp_path / "cache", tiny_model(), export)


@pytest.mark.parametrize("edit", [{"short_factor": [4.0] * 8}, {"rope_type": "default"}])
def test_editing_longrope_after_loading_does_not_lift_its_limit(edit):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = tiny_model("phi3", rope_parameters=rope)
    model.config.rope_parameters.update(edit)
    with attach(model, "streaming") as cache, pytest.raises(KvpopError, match="after 64 tokens"):
        cache.prefill(tokens(70))


def test_an_attached_model_is_not_pickled():
    with attach(model := tiny_model(), "streaming"), pytest.raises(KvpopError, match="pickled"):
        pickle.dumps(model)


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_a_gpu_gets_a_dtype_that_it_has(monkeypatch, capability, dtype):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: capability)
    assert (usual_dtype("cuda:0"), usual_dtype("cpu")) == (dtype, torch.float32)


def packed(model):
    """As transformers holds an AWQ or GPTQ checkpoint: each matrix is a buffer of codes, under another name."""
    layers = model.model.layers
    for name, module in list(layers.named_modules()):
        if isinstance(module, torch.nn.Linear):
            codes = torch.nn.Module()
            codes.register_buffer("qweight", (module.weight.T * 16).int())
            layers.set_submodule(name, codes)
    model.is_quantized = True
    return model


def test_a_model_whose_matrices_are_packed_is_known_by_its_embeddings():
    trained = describe(tiny_model())
    assert trained.incompatibility(describe(packed(tiny_model()))) == ""
    assert "embeddings" in trained.incompatibility(describe(packed(tiny_model(seed=1))))
    unrecorded = trained.model_copy(update={"embeddings": ""})
    assert "not on record" in unrecorded.incompatibility(describe(packed(tiny_model())))


def test_models_that_differ_only_in_stored_buffers_are_not_the_same():
    models = [tiny_model(), tiny_model()]
    for scale, model in enumerate(models):
        model.model.layers[0].mlp.register_buffer("scales", torch.full([4], float(scale)))
    first, second = map(describe, models)
    assert first.exact_mismatch(second) and first.digest != second.digest
    # Files of earlier releases record no buffers.
    assert not first.model_copy(update={"buffers": ""}).exact_mismatch(second)


@pytest.mark.parametrize("nested", [False, True])
def test_4_bit_models_differ_by_their_scales_and_stay_themselves_when_run(tmp_path, nested):
    pytest.importorskip("bitsandbytes")
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    digests = []
    for factor in (1, 2):
        model = tiny_model()
        model.model.layers[1].mlp.up_proj.weight.data[64:] *= factor
        model.save_pretrained(tmp_path)
        quantized = AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=config, device_map="cpu"
        )
        digests.append(describe(quantized).digest)
        quantized(tokens(5))
        assert describe(quantized).digest == digests[-1]
    assert digests[0] != digests[1]
