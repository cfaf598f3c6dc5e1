import csv
import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvpop.cli.fit import parse_config
from kvpop.data import Batches
from kvpop.export import read_export
from kvpop.train.checkpoint import read_checkpoint
from kvpop.train.config import TrainConfig

FIXTURES = Path(__file__).parents[1] / "fixtures"
DEBUG = ("fit", "--config", "debug", "--trainer.max_steps", 3)


@pytest.mark.parametrize("scorer", ["mlp", "mlstm"])
def test_fit_export_generate_and_eval(kvpop, scorer):
    text = "".join(f"Line {n} says that {n} times {n} is {n * n}. " for n in range(4))
    Path("held-out.txt").write_text(text)
    assert "val/kl" in kvpop(*DEBUG, "--model.scorer", scorer, "--data.validation", "held-out.txt").out
    with next(Path("runs/debug").rglob("metrics.csv")).open() as file:
        logged = {name: float(value) for row in csv.DictReader(file) for name, value in row.items() if value}
    assert {"train/kl", "train/score_loss", "tokens_per_second", "scorer_lr", "val/kl", "val/recall"} <= set(
        logged
    )
    kvpop("export", "runs/debug/last.ckpt", "scorers")
    assert (
        "dense would hold"
        in kvpop("generate", "--policy", "scorers", "--prompt", "Hi", "--max_new_tokens", 70).err
    )
    assert evaluated(kvpop) == pytest.approx(logged["val/kl"], abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--config", "degub"), "neither a file nor a preset (debug"),
        (("--model.budget", 12), "not above sinks + window"),
        (("--model.budget", 192), "nothing would ever be evicted"),
        (("--model.scorer", "gru"), "mlp"),
        (("--model.buget", 99), "buget"),
        (("--model.scorer_lr", -1), "model.scorer_lr must be"),
        (("--model.keep_features", "kept", "--model.kl_stage", "null"), "model.kl_weight must be 0"),
        (("--model.kl_stage", 1), "model.kl_stage must be"),
        (("--model.scorer_width", 10**9), "Lower model.scorer_width"),
        (("--model.scorer_width", 10**30), "Lower model.scorer_width"),
        (("--model.backbone", "lora", "--model.lora_rank", 10**12), "model.lora_rank"),
        (("--data.facts", 2), "data.facts must be"),
        (("--model.init_from", "nowhere"), "nowhere"),
        (("--trainer.precision", "bf16-true"), "bf16-mixed"),
        (("--trainer.accumulate_grad_batches", 0), "must be 1 or more"),
        (("--trainer.strategy", "fsdp"), "ddp or fsdp2"),
        (("--data.train", "absent.jsonl"), "absent.jsonl"),
        (("--data.train", "short.jsonl"), "evicted"),
        (("--data.train", "broken.jsonl"), "broken.jsonl, line 40"),
    ],
)
def test_bad_input_stops_before_the_first_step(refused, options, message):
    Path("short.jsonl").write_text('{"text": "Short."}\n' * 9)
    Path("broken.jsonl").write_text('{"text": "Fine."}\n' * 39 + '{"text": ')
    assert message in refused(*DEBUG, *options)
    assert not list(Path().rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("options", "unit"),
    [
        ((), "head"),
        (("--model.allocation", "layer", "--model.kl_weight", 0), "layer"),
        (("--model.keep_features", "kept", "--model.name", "tiny:gemma3_text"), "head"),
        (("--config", "paper"), None),
    ],
)
def test_the_calibrated_allocation_travels_in_the_export(kvpop, options, unit):
    kvpop(*DEBUG, *options)
    kvpop("export", "runs/debug", "scorers")
    config = read_export(Path("scorers")).config
    assert (config.budget.allocation and config.budget.allocation.unit) == unit
    assert config.scorer.hidden_state == (unit is not None)
    assert config.budget.head_slots(config.backbone.shape).float().mean() <= 64
    assert "kvpop fit --config run.yaml" in Path("scorers/README.md").read_text()


def test_the_cards_config_makes_the_same_scorers(kvpop):
    kvpop(*DEBUG, "--seed_everything", 3)
    kvpop("export", "runs/debug", "first")
    Path("run.yaml").write_text(Path("first/README.md").read_text().split("```yaml")[1].split("```")[0])
    kvpop("fit", "--config", "run.yaml")
    kvpop("export", "runs/kvpop", "second")
    for name in ("scorers.safetensors", "README.md"):
        assert Path("first", name).read_bytes() == Path("second", name).read_bytes()


def test_a_new_run_sets_an_earlier_checkpoint_aside(kvpop):
    kvpop(*DEBUG)
    earlier = Path("runs/debug/last.ckpt").read_bytes()
    kvpop(*DEBUG, "--seed_everything", 1)
    assert Path("runs/debug/run-1.ckpt").read_bytes() == earlier
    assert Path("runs/debug/last.ckpt").samefile("runs/debug/run-2.ckpt")


def test_sources_follow_one_flag_and_may_be_named_in_brackets(kvpop):
    def sources(*flags):
        return parse_config(["--config", "debug", *flags, "--model.budget", "48"]).data["train"]

    assert sources("--data.train", "a b", "é") == ["a b", "é"]
    assert sources("--data.train", "a", "--data.train+", "b", "c") == ["a", "b", "c"]
    assert sources("--data.train", "[old]") == ["old"]
    Path("[old]").mkdir()
    assert sources("--data.train", "[old]") == sources("--data.train=[old]") == ["[old]"]
    assert TrainConfig.from_settings({"model.name": "m", "data.train": "[old]"}).data["train"] == ["[old]"]


def test_export_refuses_what_is_not_a_checkpoint(refused):
    torch.save({"kvpop": Path("an object")}, "pickled.ckpt")
    Path("cut.ckpt").write_bytes(Path("pickled.ckpt").read_bytes()[:50])
    for name in ("pickled.ckpt", "cut.ckpt", "absent.ckpt"):
        assert name in refused("export", name, "scorers")


def test_a_flag_with_a_checkpoint_is_applied_or_refused(kvpop, refused):
    kvpop(*DEBUG, "--model.scorer", "mlstm", "--trainer.default_root_dir", "run")
    resume = ("fit", "--ckpt_path", "run/last.ckpt")
    assert "model.scorer is mlstm" in refused(*resume, "--model.scorer", "mlp")
    assert "below the 3 steps" in refused(*resume, "--trainer.max_steps", 2)
    assert "same weights" in refused(*resume, "--trainer.max_steps", 4, "--model.name", "tiny:qwen3")
    before = read_checkpoint(Path(shutil.copy("run/last.ckpt", "before.ckpt")))
    kvpop(*resume, "--trainer.max_steps", 5, "--model.scorer_lr", 0)
    after = read_checkpoint(Path("run/last.ckpt"))
    assert after["global_step"] == 5
    torch.testing.assert_close(after["state_dict"], before["state_dict"], atol=0, rtol=0)


def test_data_that_changed_under_a_run_is_refused(kvpop, refused):
    Path("text.txt").write_text("All work and no play. " * 40)
    kvpop(*DEBUG, "--data.train", "text.txt", "--data.validation", "text.txt")
    Path("text.txt").write_text("All play and no work. " * 40)
    assert "has changed" in refused("fit", "--ckpt_path", "runs/debug/last.ckpt", "--trainer.max_steps", 4)


def test_a_full_disk_leaves_the_previous_checkpoint(kvpop, refused, monkeypatch):
    kvpop(*DEBUG)

    def write_half(checkpoint, file):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("torch.save", write_half)
    assert "No space left" in refused(*DEBUG, "--trainer.max_steps", 4, "--ckpt_path", "last")
    assert read_checkpoint(Path("runs/debug/last.ckpt"))["global_step"] == 3
    assert sorted(path.name for path in Path("runs/debug").iterdir()) == ["last.ckpt", "logs", "run-1.ckpt"]


def test_wandb_without_an_account_logs_to_a_folder(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB")}
    environment |= {
        "HOME": str(tmp_path),
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "WANDB_ERROR_REPORTING": "false",
    }
    command = [sys.executable, "-m", "kvpop", *map(str, DEBUG), "--wandb", "tests"]
    subprocess.run(command, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL, check=True, timeout=300)
    (record,) = tmp_path.glob("runs/debug/wandb/offline-run-*/*.wandb")
    assert b"train/kl" in record.read_bytes()
    assert list(tmp_path.rglob("metrics.csv"))


@pytest.mark.parametrize(
    ("scorer", "backbone"),
    [("mlp", "lora"), ("mlstm", "full"), ("streaming", "full"), ("dms", "frozen"), ("dms", "lora")],
)
def test_an_export_runs_as_it_validated(kvpop, scorer, backbone):
    Path("held-out.txt").write_text(
        "".join(f"Line {n} says that {n} times {n} is {n * n}. " for n in range(4))
    )
    settings = ("--model.scorer", scorer, "--model.backbone", backbone, "--model.backbone_lr", 3e-3)
    validated = float(
        kvpop(*DEBUG, *settings, "--data.validation", "held-out.txt").out.split("val/kl ")[1].split()[0]
    )
    kvpop("export", "runs/debug", "scorers")
    assert Path("scorers/backbone.safetensors").exists() == (backbone != "frozen")
    assert evaluated(kvpop) == pytest.approx(validated, abs=2e-4) and validated > 0.01
    assert (
        "tokens" in kvpop("generate", "--policy", "scorers", "--prompt", "Hi" * 40, "--max_new_tokens", 9).err
    )


def evaluated(kvpop):
    options = (
        "--data",
        "held-out.txt",
        "--protect_prompt",
        "false",
        "--dtype",
        "float32",
        "--output",
        "results",
    )
    assert "random" in kvpop("eval", "--policy", "scorers", *options).out
    rows = map(json.loads, Path("results/rows.jsonl").read_text().splitlines())
    (row,) = (row for row in rows if row["policy"] == "scorers")
    return row["score"]


def test_a_run_that_ends_early_is_saved(kvpop):
    kvpop(*DEBUG, "--trainer.max_epochs", 1, "--trainer.limit_train_batches", 2)
    assert read_checkpoint(Path("runs/debug/last.ckpt"))["global_step"] == 2


def test_weights_that_are_not_finite_never_replace_a_checkpoint(kvpop, refused):
    kvpop(*DEBUG)
    assert "not finite" in refused(
        *DEBUG, "--ckpt_path", "last", "--trainer.max_steps", 4, "--model.weight_decay", 1e60
    )
    assert read_checkpoint(Path("runs/debug/last.ckpt"))["global_step"] == 3


def test_another_batch_size_goes_on_from_the_next_row(kvpop, monkeypatch):
    read, documents = [], Batches._documents
    monkeypatch.setattr(Batches, "_documents", lambda *args: (read.append(args[1]), documents(*args))[1])
    kvpop(*DEBUG, "--data.batch_size", 4)
    kvpop(*DEBUG, "--ckpt_path", "last", "--data.batch_size", 1, "--trainer.max_steps", 5)
    assert read == list(range(14))


def test_a_config_as_windows_saves_it(kvpop, refused):
    Path("run.yaml").write_text("trainer:\n\n  max_steps: 1\n", encoding="utf-8-sig", newline="\r\n")
    kvpop("fit", "--config", "debug", "--config", "run.yaml")
    assert read_checkpoint(Path("runs/debug/last.ckpt"))["global_step"] == 1
    Path("run.yaml").write_text("seed_everything: 1", encoding="utf-16")
    for command in ("fit", "eval"):
        assert "not UTF-8" in refused(command, "--config", "run.yaml")


@pytest.mark.parametrize("release", ["checkpoint-v1", "release-8382917"])
def test_a_released_checkpoint_exports_and_resumes(kvpop, release):
    """`kvpop fit --config debug --model.scorer_width 4` wrote them, the first at commit 98a0778."""
    released = FIXTURES / release / "last.ckpt"
    kvpop("export", released, "scorers")
    config = read_export(Path("scorers")).config
    assert (config.budget.bits, config.training["steps"]) == (16, 20)
    assert bool(config.budget.allocation.by_budget) == (release != "checkpoint-v1")

    changes = (
        "--trainer.max_steps",
        21,
        "--data.train",
        "builtin:code",
        "--trainer.default_root_dir",
        "more",
    )
    kvpop("fit", "--ckpt_path", released, *changes)
    kvpop("export", "more", "scorers")
    resumed = read_export(Path("scorers")).config
    assert (resumed.training["steps"], resumed.budget) == (21, config.budget)
    # The first release read all the data.
    assert (resumed.training["config"]["data"]["train_pool"] is None) == (release == "checkpoint-v1")


def test_a_released_checkpoint_exports_what_its_release_did(kvpop):
    released = FIXTURES / "release-8382917"
    kvpop("export", released / "last.ckpt", "scorers")
    now = read_export(Path("scorers"))
    then = read_export(released / "scorers")
    assert now.config == then.config.model_copy(update={"format_version": now.config.format_version})
    torch.testing.assert_close(now.scorer.state_dict(), then.scorer.state_dict(), atol=0, rtol=0)


def test_the_logged_config_is_the_runs(kvpop):
    stopping = ("--trainer.callbacks", "EarlyStopping", "--trainer.callbacks.monitor", "val/kl")
    kvpop(*DEBUG, *stopping, "--trainer.precision", "32-true")
    logged = parse_config(["--config", "runs/debug/logs/version_0/config.yaml"])
    assert logged.plain_settings() == read_checkpoint(Path("runs/debug/last.ckpt"))["kvpop"]["settings"]
    assert logged.trainer_arguments()["callbacks"][0].monitor == "val/kl"


def test_a_section_may_be_a_file(tmp_path):
    section = tmp_path / "model.yaml"
    section.write_text("budget: 48")
    assert parse_config(["--config", "debug", "--model", str(section)]).model.budget == 48


def test_the_model_and_the_data_are_required(refused):
    assert "model.name" in refused("fit", "--data.train", "builtin:docs")
    assert "data.train" in refused("fit", "--model.name", "tiny:llama")


def test_a_run_that_is_lengthened_calibrates_again(kvpop):
    kvpop(*DEBUG)
    first = read_checkpoint(Path("runs/debug/last.ckpt"))["kvpop"]["export"]["budget"]["allocation"]
    kvpop(*DEBUG, "--ckpt_path", "last", "--trainer.max_steps", 8)
    second = read_checkpoint(Path("runs/debug/last.ckpt"))["kvpop"]["export"]["budget"]["allocation"]
    assert None not in (first, second) and first != second
