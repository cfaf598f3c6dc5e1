"""Checkpoints that are stored quantized. The tests make them, with the tensors' names and dtypes of each format."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from serving.harness import assert_same, engine, needs_vllm, served_replies
from support import tokens, untrained_export

from kvpop import KvpopError
from kvpop.export import Export, read_export, write_export
from kvpop.hf.tiny import tiny_model
from kvpop.serving.settings import ServerConfig, Service
from kvpop.serving.weights import Checkpoint, check_tuning

FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}


def fp8(matrix):
    scale = matrix.abs().max() / torch.finfo(torch.float8_e4m3fn).max
    return {"weight": (matrix / scale).to(torch.float8_e4m3fn), "weight_scale": scale}


def packed(matrix):
    """Eight codes to an int32, as AWQ and GPTQ store them."""
    scales = matrix.abs().amax(1) / 7
    codes = (matrix.T / scales).round().int() + 8
    words = (codes.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()
    return {"qweight": words, "scales": scales[None].half()}


FORMATS = {"fp8": fp8, "awq": packed, "gptq": packed}


def quantized_weights(model, method):
    for name, weight in model.state_dict().items():
        if name.endswith("_proj.weight"):
            for part, tensor in FORMATS[method](weight).items():
                yield name.removesuffix("weight") + part, tensor
        elif method == "awq" and name.endswith("layernorm.weight"):
            # AWQ moves a scale for each channel from the matrices into the norm before them.
            yield name, (weight / torch.linspace(1, 8, len(weight))).half()
        else:
            yield name, weight.half()


def service_for(model, method, export, **settings):
    model.config.quantization_config = {"quant_method": method}
    return Service(ServerConfig(policy=str(export), **settings), model.config, torch.float16)


def load(model, method, export, **settings):
    checkpoint = Checkpoint(service_for(model, method, export, **settings))
    return dict(checkpoint.checked_and_tuned(quantized_weights(model, method)))


@pytest.fixture
def export(tmp_path):
    return untrained_export(tiny_model("qwen3"), "mlp", tmp_path / "scorers")


@pytest.mark.parametrize("method", FORMATS)
def test_scorers_hold_for_their_model_quantized_and_for_no_other(method, export):
    own = tiny_model("qwen3")
    assert load(own, method, export).keys() == dict(quantized_weights(own, method)).keys()
    other = tiny_model("qwen3", seed=1)
    with pytest.raises(KvpopError, match=r"\(quantized\): the weights differ.*allow_other_weights"):
        load(other, method, export)
    assert load(other, method, export, allow_other_weights=True)


def test_a_quantized_model_with_another_rope_is_refused(export):
    model = tiny_model("qwen3", rope_parameters={"rope_type": "default", "rope_theta": 77.0})
    with pytest.raises(KvpopError, match="rope_parameters was"):
        load(model, "fp8", export)


def test_an_exports_own_weights_are_not_added_to_quantized_ones(export, tmp_path):
    plain = read_export(export)
    config = plain.config.model_copy(update={"tuning": "full"})
    write_export(Export(config, plain.scorer, {"model.norm.weight": torch.ones(64)}), tmp_path / "tuned")
    with pytest.raises(KvpopError, match="Serve the unquantized model"):
        check_tuning(service_for(tiny_model("qwen3"), "fp8", tmp_path / "tuned"))


def declare(folder, quantization, scales):
    """Makes a saved model declare `quantization`, with the named `scales` in each layer's attention."""
    config_file = Path(folder, "config.json")
    config = json.loads(config_file.read_text())
    config_file.write_text(json.dumps(config | {"quantization_config": quantization}))
    weights = load_file(Path(folder, "model.safetensors"))
    for layer in range(config["num_hidden_layers"]):
        weights |= {f"model.layers.{layer}.self_attn.{name}": torch.tensor(0.1) for name in scales}
    save_file(weights, Path(folder, "model.safetensors"))


# Their matrices stay unquantized, since this CPU build of vLLM has no kernel for FP8.
DECLARATIONS = {
    "compressed-tensors": (
        {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": FP8_CACHE},
        ("k_scale", "v_scale"),
    ),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["*"], "kv_cache_scheme": FP8_CACHE},
        ("k_proj.k_scale", "v_proj.v_scale"),
    ),
}


@needs_vllm
@pytest.mark.parametrize("method", DECLARATIONS)
def test_a_checkpoint_that_declares_an_fp8_cache_is_served(method, llama, tmp_path):
    model, folder = llama
    settings = {"policy": str(untrained_export(model, "mlp", tmp_path / "scorers"))}

    def replies():
        with engine(folder, settings, dtype="bfloat16") as llm:
            return served_replies(llm, [tokens(60)[0].tolist()], 10)[0]

    plain = replies()
    declare(folder, *DECLARATIONS[method])
    assert_same(replies(), plain)
