"""Training from Python: `kvpop.fit`, a plain `Trainer`, and a scorer of one's own."""

import math
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from support import assert_close, feed, fit, masked_logits, tokens, visibility
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import kvpop
from kvpop import KvpopError
from kvpop.cli.main import main
from kvpop.export import read_export
from kvpop.hf.tiny import FAMILIES, tiny_model, tiny_tokenizer
from kvpop.hf.wrappers import twin_of

RECORDS = [{"text": " ".join(str(row * step**2) for step in range(30))} for row in range(1, 9)]
RECIPE = {"budget": 24, "window": 8, "calibration_documents": 1, "warmup_steps": 1, "kl_stage": 0.5}
TRAINER = {"max_steps": 4, "accelerator": "cpu", "devices": 1, "enable_progress_bar": False}
SMALL = RECIPE | TRAINER | {"length": 64, "validation_limit": 1}
OWN = """
import torch, kvpop
class Keyed(kvpop.LayerScorer):
    def __init__(self, shape):
        super().__init__()
        self.linear = torch.nn.Linear(shape.head_dim, 1)
        self.register_buffer("gain", torch.rand(()) + 1)
    def forward(self, keys, values, hidden):
        return self.linear(keys)[..., 0] * self.gain
open("imported", "w").close()
"""


def weights_of(folder):
    return read_export(Path(folder)).scorer.state_dict()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_trains_through_both_stages(family):
    run = kvpop.fit(f"tiny:{family}", RECORDS, activation_checkpointing=True, packing=True, **SMALL)
    assert 0 < run.measures["val/kl"] < math.inf and run.measures["val/recall"] > 0
    assert read_export(run.export("scorers")).config.budget.allocation is not None


def test_it_gives_what_the_command_gives():
    run = kvpop.fit(config="debug", max_steps=4, seed=3, output="python", accelerator="cpu")
    fit(["--config=debug", "--trainer.max_steps=4", "--seed_everything=3", "--trainer.accelerator=cpu"])
    main(["export", "runs/debug", "command"])
    torch.testing.assert_close(weights_of(run.export("scorers")), weights_of("command"), atol=0, rtol=0)
    assert run.checkpoint == Path("python/run-1.ckpt")


@pytest.mark.parametrize("backbone", ["frozen", "lora", "full"])
def test_a_loaded_model_trains_as_its_name_does_and_stays_as_it_was(backbone):
    import datasets

    model, named = tiny_model(), kvpop.fit("tiny:llama", RECORDS, backbone=backbone, **SMALL)
    run = kvpop.fit(model, datasets.Dataset.from_list(RECORDS), backbone=backbone, output="loaded", **SMALL)
    assert run.model is model and run.measures == pytest.approx(named.measures, rel=1e-5)
    torch.testing.assert_close(model.state_dict(), tiny_model().state_dict(), atol=0, rtol=0)
    assert all(weight.requires_grad for weight in model.parameters())
    assert model(tokens(9)).logits.isfinite().all()
    with kvpop.attach(model, run.export("scorers")) as cache:
        assert cache.prefill(tokens(50)).isfinite().all()


@pytest.mark.parametrize("backbone", ["frozen", "lora"])
def test_four_bit_weights_train_scorers_for_themselves_and_their_base(backbone):
    pytest.importorskip("bitsandbytes")
    tiny_model().save_pretrained("model")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained("model", quantization_config=config, device_map="cpu")
    with torch.no_grad():
        before = model(tokens(9)).logits
    run = kvpop.fit(model, RECORDS, tokenizer=tiny_tokenizer(), backbone=backbone, **SMALL)
    moments = torch.load(run.checkpoint)["optimizer_states"][0]["state"].values()
    assert sum(bool(each["exp_avg"].any()) for each in moments) >= len(moments) - 1
    for each in (model, tiny_model()):
        with kvpop.attach(each, run.export("scorers")) as cache:
            assert cache.prefill(tokens(50)).isfinite().all()
    with torch.no_grad():
        assert_close(model(tokens(9)).logits, before)
        torch.testing.assert_close(twin_of(model)(tokens(9)).logits, before, atol=0.05, rtol=0)
    twin_of(model).model.layers[0].mlp.up_proj.weight.to("meta")
    assert not model.model.layers[0].mlp.up_proj.weight.quant_state.absmax.is_meta
    with pytest.raises(KvpopError, match="Quantized weights cannot be trained"):
        kvpop.fit(model, RECORDS, tokenizer=tiny_tokenizer(), backbone="full", **SMALL)


def test_hub_kernels_that_transformers_cannot_take_out_are_refused(monkeypatch):
    monkeypatch.delattr("transformers.PreTrainedModel.reset_kernels", raising=False)
    monkeypatch.setattr("transformers.PreTrainedModel.use_kernels", True)
    monkeypatch.setattr("transformers.PreTrainedModel.train", torch.nn.Module.train)
    with pytest.raises(KvpopError, match="Load the model with use_kernels=False"):
        kvpop.fit(tiny_model(), RECORDS, **SMALL)


def test_a_precision_plugin_stands_on_resuming():
    plugin = {
        "class_path": "lightning.pytorch.plugins.MixedPrecision",
        "init_args": {"precision": "bf16-mixed", "device": "cpu"},
    }
    kvpop.fit("tiny:llama", RECORDS, plugins=plugin, **SMALL)
    run = kvpop.fit(data=RECORDS, plugins=plugin, ckpt_path="last", max_steps=5)
    training = read_export(run.export("scorers")).config.training
    assert (training["steps"], training["config"]["trainer"]["precision"]) == (5, "bf16-mixed")


def test_a_plain_trainer_calibrates_saves_resumes_and_exports():
    def train(resumed=None, **changes):
        lightning.seed_everything(0)
        module = kvpop.ScorerTraining("tiny:llama", **RECIPE | changes)
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            "saved", "third", every_n_train_steps=3, save_top_k=-1
        )
        trainer = lightning.Trainer(**TRAINER, callbacks=[saver], logger=False)
        trainer.fit(module, datamodule=kvpop.TextData(RECORDS, length=64), ckpt_path=resumed)
        return read_export(module.export("scorers"))

    whole, resumed = train(), train("saved/third.ckpt")
    assert whole.config.budget.allocation == resumed.config.budget.allocation is not None
    torch.testing.assert_close(resumed.scorer.state_dict(), whole.scorer.state_dict(), atol=0, rtol=0)
    with pytest.raises(KvpopError, match=r"model\.window is 8"):
        train("saved/third.ckpt", window=9)
    main(["export", "saved/third.ckpt", "earlier"])
    assert read_export(Path("earlier")).config.training["steps"] == 3


def test_a_second_run_in_the_folder_leaves_the_first_its_scorers():
    first, second = (kvpop.fit("tiny:llama", RECORDS, **SMALL | {"budget": slots}) for slots in (24, 40))
    assert [read_export(run.export("scorers")).config.budget.slots for run in (first, second)] == [24, 40]


def test_a_runs_checkpoint_stays_its_own_and_as_private_as_it_was():
    first = kvpop.fit("tiny:llama", RECORDS, **SMALL).checkpoint
    first.chmod(0o600)
    saved = first.read_bytes()
    second = kvpop.fit("tiny:llama", RECORDS, **SMALL | {"budget": 40}).checkpoint
    assert kvpop.fit(data=RECORDS, ckpt_path=first).checkpoint == first
    longer = kvpop.fit(data=RECORDS, ckpt_path=first, max_steps=5)
    assert read_export(longer.export("scorers")).config.budget.slots == 24
    assert first.read_bytes() == saved != second.read_bytes()
    assert {path.stat().st_mode & 0o777 for path in first.parent.glob("*.ckpt")} == {0o600}


def test_a_finished_run_is_returned_only_for_what_made_it():
    asked = {"model": "tiny:llama", "data": RECORDS, "ckpt_path": "last"} | SMALL
    finished = kvpop.fit(**asked).checkpoint
    assert kvpop.fit(**asked, log_every_n_steps=2).checkpoint == finished
    for change in ({"budget": 40}, {"seed": 1}, {"scorer_lr": 0.1}, {"facts": 0}, {"data": RECORDS[1:]}):
        with pytest.raises(KvpopError, match="has finished, and was trained with"):
            kvpop.fit(**asked | change)


def test_a_finished_run_is_not_returned_for_an_edited_scorer():
    Path("own.py").write_text(OWN)
    kvpop.fit("tiny:llama", RECORDS, scorer="own.py:Keyed", **SMALL)
    Path("own.py").write_text(OWN.replace("* self.gain", "* self.gain * -2"))
    with pytest.raises(KvpopError, match="code has changed"):
        kvpop.fit("tiny:llama", RECORDS, scorer="own.py:Keyed", ckpt_path="last", **SMALL)


def test_it_leaves_the_callers_state_and_takes_any_seed():
    def state():
        variables = {name: value for name, value in os.environ.items() if name.startswith(("PL_", "CUBLAS"))}
        deterministic = torch.are_deterministic_algorithms_enabled()
        return torch.get_rng_state().tolist(), random.getstate(), variables, deterministic

    before = state()
    kvpop.fit("tiny:llama", RECORDS, seed=-1, deterministic=True, **SMALL)
    assert state() == before


@pytest.mark.parametrize("backbone", ["frozen", "lora", "full"])
def test_a_model_loaded_for_inference_trains_as_any_other(backbone):
    expected = kvpop.fit(tiny_model(), RECORDS, backbone=backbone, **SMALL).measures
    with torch.inference_mode():
        assert kvpop.fit(tiny_model(), RECORDS, backbone=backbone, **SMALL).measures == expected


def test_text_past_the_trained_length_is_refused():
    with pytest.raises(KvpopError, match="sound only for 48 tokens"):
        kvpop.fit(tiny_model(max_position_embeddings=48), RECORDS, **SMALL)


def test_the_word_false_is_never_true():
    words = dict.fromkeys(["packing", "hidden_state", "protect_prompt"], "false")
    config = read_export(kvpop.fit("tiny:llama", RECORDS, **SMALL, **words).export("scorers")).config
    settings = config.training["config"]["model"] | config.training["config"]["data"]
    assert all(settings[name] is False for name in words)
    with pytest.raises(KvpopError, match="hidden_state must be True or False"):
        kvpop.ScorerTraining("tiny:llama", hidden_state="false")
    with pytest.raises(KvpopError, match="packing must be True or False"):
        kvpop.TextData(RECORDS, packing="false")


def test_an_export_names_no_local_path_and_still_finds_its_model(tmp_path, monkeypatch):
    for part in (tiny_model(), tiny_tokenizer()):
        part.save_pretrained("acme/model")
    Path("acme/own.py").write_text(OWN)
    Path("acme/text.txt").write_text(RECORDS[-1]["text"])
    local = {"validation": "acme/text.txt", "scorer": "acme/own.py:Keyed", "output": "acme/run"} | SMALL
    start = kvpop.fit("acme/model", "acme/text.txt", **local).export("acme/start")
    run = kvpop.fit("acme/model", ["acme/text.txt"], init_from=start, keep_features="acme/kept", **local)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    scorers = run.export("scorers")
    assert not [file.name for file in scorers.iterdir() if b"acme" in file.read_bytes()]

    asked = {"policy": scorers, "data": RECORDS, "length": 64, "limit": 1}
    assert kvpop.evaluate(**asked).rows[0].model == str(tmp_path / "acme/model")
    shutil.rmtree(tmp_path / "acme")
    with pytest.raises(KvpopError, match="Name it with --model"):
        kvpop.evaluate(**asked)


def test_a_report_replaces_neither_its_data_nor_a_strangers_file():
    Path("rows.csv").write_text("text\n" + "Mine. " * 20)
    asked = {"budget": 24, "window": 8, "output": "."}
    with pytest.raises(KvpopError, match="overwrite the input"):
        kvpop.evaluate("tiny:llama", "streaming", data="rows.csv", **asked)
    with pytest.raises(KvpopError, match=r"would overwrite rows\.csv"):
        kvpop.evaluate("tiny:llama", "streaming", data=RECORDS, **asked)


def test_text_is_checked_again_for_a_second_module():
    data = kvpop.TextData(RECORDS, length=64, validation_limit=1)
    lightning.Trainer(**TRAINER).fit(kvpop.ScorerTraining("tiny:llama", **RECIPE), datamodule=data)
    with pytest.raises(KvpopError, match=r"data\.length \(64\) is not above"):
        lightning.Trainer(**TRAINER).fit(kvpop.ScorerTraining("tiny:llama", budget=64), datamodule=data)
    with pytest.raises(KvpopError, match=r"model\.loss must be one of 'listwise'"):
        kvpop.ScorerTraining("tiny:llama", loss="Listwise")


def test_an_own_scorer_decodes_as_the_masked_pass_and_runs_only_code_that_is_named():
    Path("own.py").write_text(OWN)
    run = kvpop.fit("tiny:llama", "builtin:docs", scorer="own.py:Keyed", train_limit=4, output="run", **SMALL)
    scorers, text = run.export("scorers"), tokens(70)
    steps, seen = visibility(run.model.cpu().float(), scorers, text)
    assert_close(steps, masked_logits(run.model, text, seen))
    with kvpop.attach(run.model, scorers, 32) as cache:
        assert_close(feed(run.model, cache, text, 25), steps)

    Path("imported").unlink()
    commands = [
        ["export", "run", "again"],
        ["generate", "--policy", "again", "--prompt", "Hello"],
        ["fit", "--ckpt_path", "run/last.ckpt", "--trainer.max_steps", "6"],
    ]
    script = f"""
import contextlib, os
from kvpop.cli.main import main
for argv in {commands}:
    with contextlib.suppress(SystemExit):
        main(argv)
assert not os.path.exists("imported")
main(["generate", "--policy", "again+own.py:Keyed", "--prompt", "Hello", "--max_new_tokens", "40"])
main("eval --policy again+own.py:Keyed --data builtin:held-out --length 96 --limit 1 --protect_prompt false".split())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for said in ("FOLDER+FILE.py:Keyed", "model.scorer is own.py:Keyed in", "dense would hold"):
        assert said in done.stderr


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda keys: keys, "must return a tensor of"),
        (lambda keys: keys[..., 0].cumsum(-1), "when it comes alone"),
    ],
)
def test_a_scorer_that_could_not_decode_is_refused(score, message):
    class Wrong(kvpop.LayerScorer):
        def __init__(self, shape):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.zeros(()))

        def forward(self, keys, values, hidden):
            return score(keys) * self.gain

    # A later class of the same name.
    type("Wrong", (kvpop.LayerScorer,), {})

    with pytest.raises(KvpopError, match=message):
        kvpop.fit("tiny:llama", RECORDS, scorer=Wrong, **SMALL)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"budgt": 3}, "no setting 'budgt'. Choose from: budget"),
        ({"budget": "many"}, "model.budget"),
        ({"scorer": "lstm"}, "model.scorer must be mlp"),
        ({"data": {"train": RECORDS}}, "pick one split"),
        ({"data": [*RECORDS, "text"]}, "row 9 is no record"),
        ({"config": "quick"}, "neither a file nor a preset"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(KvpopError, match=message):
        kvpop.fit(**{"model": "tiny:llama", "data": RECORDS} | SMALL | settings)


def test_a_trainer_without_steps_is_refused():
    with pytest.raises(KvpopError, match="Give the Trainer max_steps"):
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False)
        trainer.fit(
            kvpop.ScorerTraining("tiny:llama", **RECIPE), datamodule=kvpop.TextData(RECORDS, length=64)
        )
