"""Training under Lightning's CUDA accelerator."""

import math
from pathlib import Path

import lightning
import pytest
import torch
import yaml
from torch.nn.modules.module import register_module_forward_hook
from transformers import AutoModelForCausalLM

import kvpop
from kvpop.export import read_export
from kvpop.train.checkpoint import read_checkpoint
from pretend_cuda.machine import AMPERE, TURING, pretend_gpu

RECORDS = [{"text": " ".join(str(row * step**2) for step in range(30))} for row in range(1, 9)]
RECIPE = {"budget": 24, "window": 8, "calibration_documents": 1, "warmup_steps": 1, "kl_stage": 0.5}
TRAINER = {"max_steps": 2, "devices": 1, "enable_progress_bar": False}
SMALL = RECIPE | TRAINER | {"length": 64, "validation_limit": 1}


class Gradients(lightning.Callback):
    def __init__(self):
        self.steps = []

    def on_after_backward(self, trainer, module):
        trained = (weight for weight in module.parameters() if weight.requires_grad)
        self.steps.append(torch.cat([weight.grad.flatten().cpu() for weight in trained]))
        self.device = module.device.type


def gradients(model, accelerator, **settings):
    """Of each step of a run in fp32."""
    lightning.seed_everything(0)
    recorded = Gradients()
    trainer = lightning.Trainer(
        **TRAINER, accelerator=accelerator, callbacks=[recorded], logger=False, enable_checkpointing=False
    )
    data = kvpop.TextData(RECORDS, length=64, validation_limit=1)
    trainer.fit(kvpop.ScorerTraining(model, **RECIPE | settings), datamodule=data)
    assert recorded.device == accelerator
    return recorded.steps


def assert_same_gradients(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        assert (found - wanted).norm() < 1e-4 * wanted.norm()


def precision_of(run):
    """What a run's checkpoint, export and logged config all say."""
    saved = read_checkpoint(run.checkpoint)["kvpop"]
    logged = yaml.safe_load(max(run.checkpoint.parent.rglob("config.yaml")).read_text())
    (precision,) = {
        saved["settings"]["trainer.precision"],
        saved["export"]["training"]["config"]["trainer"]["precision"],
        logged["trainer"]["precision"],
    }
    return precision


@pytest.mark.parametrize(
    "settings",
    [{}, {"backbone": "lora"}, {"backbone": "full", "scorer": "mlstm", "activation_checkpointing": True}],
    ids=["default", "lora", "full"],
)
def test_gradients_equal_the_cpus(settings, model_folder, hub_kernels):
    expected = gradients(model_folder, "cpu", **settings)
    with pretend_gpu():
        actual = gradients(model_folder, "cuda", **settings)
    assert hub_kernels == []
    assert_same_gradients(actual, expected)


def test_a_loaded_model_trains_without_its_hub_kernels_and_keeps_them(model_folder, monkeypatch):
    class InferenceSilu(torch.nn.Module):
        def forward(self, input):
            return torch.nn.functional.silu(input.detach())

    def load(repository):
        if repository.layer_name != "Silu":
            raise FileNotFoundError(repository.layer_name)
        return InferenceSilu

    monkeypatch.setattr("kernels.LayerRepository.load", load)
    monkeypatch.setattr("kernels._internals.layer.layer._CACHED_LAYER", {})
    expected = gradients(model_folder, "cpu")
    with pretend_gpu():
        model = AutoModelForCausalLM.from_pretrained(model_folder, device_map="cuda")
        actual = gradients(model, "cuda")
        assert model.device.type == "cuda"
        activation = model.model.layers[0].mlp.act_fn
        assert not activation(torch.ones(1, device="cuda", requires_grad=True)).requires_grad
    assert_same_gradients(actual, expected)


def test_first_weights_are_drawn_on_the_host(model_folder):
    """A real GPU has a generator of its own, and fsdp2 would not use it."""
    devices = set()

    class Noting(kvpop.LayerScorer):
        def __init__(self, shape):
            super().__init__()
            self.linear = torch.nn.Linear(shape.head_dim, 1)
            devices.add(self.linear.weight.device.type)

        def forward(self, keys, values, hidden):
            return self.linear(keys)[..., 0]

    with pretend_gpu():
        gradients(model_folder, "cuda", scorer=Noting)
    assert devices == {"cpu"}


@pytest.mark.parametrize(
    "settings",
    [{"keep_features": "kept"}, {"backbone": "lora"}, {"scorer": "dms"}],
    ids=["kept features", "lora", "dms"],
)
def test_fit_trains_offline_in_bf16(settings, model_folder, hub_kernels):
    outputs = set()

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Linear) and output.is_cuda:
            outputs.add(output.dtype)

    with pretend_gpu(), register_module_forward_hook(note):
        run = kvpop.fit(model_folder, RECORDS, **SMALL | settings)
    assert outputs == {torch.bfloat16}
    assert hub_kernels == []
    assert precision_of(run) == "bf16-mixed"
    assert math.isfinite(run.measures["val/kl"])
    assert {weight.dtype for weight in read_export(run.export("scorers")).scorer.parameters()} == {
        torch.float32
    }


@pytest.mark.parametrize(
    ("capability", "settings"),
    [(TURING, {}), (AMPERE, {"precision": "32-true"}), (AMPERE, {"accelerator": "cpu"})],
    ids=["before Ampere", "when asked", "on the CPU"],
)
def test_fit_trains_in_fp32(capability, settings, model_folder):
    with pretend_gpu(capability):
        run = kvpop.fit(model_folder, RECORDS, **SMALL | settings)
    assert precision_of(run) == "32-true"


def test_a_run_that_began_in_fp32_goes_on_in_it():
    released = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1" / "last.ckpt"
    with pretend_gpu():
        run = kvpop.fit(data=RECORDS, ckpt_path=released, max_steps=21, accelerator="cuda", output="more")
    assert precision_of(run) == "32-true"


def test_a_run_that_began_in_bf16_goes_on_in_it_until_a_gpu_has_none(model_folder, caplog):
    with pretend_gpu():
        kvpop.fit(model_folder, RECORDS, **SMALL)
        assert precision_of(kvpop.fit(data=RECORDS, ckpt_path="last", max_steps=3)) == "bf16-mixed"
    with pretend_gpu(TURING):
        with pytest.raises(kvpop.KvpopError, match="has no bf16"):
            kvpop.fit(data=RECORDS, ckpt_path="last", max_steps=4, precision="bf16-mixed")
        assert precision_of(kvpop.fit(data=RECORDS, ckpt_path="last", max_steps=4)) == "32-true"
    assert "It goes on in 32-true" in caplog.text
