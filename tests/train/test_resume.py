"""Runs in real processes: killed, signalled, and spread over two ranks on loopback."""

import csv
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support import assert_close, attach, fit, greedy, tokens

from kvpop.hf.tiny import tiny_model
from kvpop.train.checkpoint import export_checkpoint, read_checkpoint

pytest.importorskip("datasets")

# Five documents: with four a step the second epoch begins before the kill, and the third after it.
RUN = "--config debug --data.length 96 --data.train_limit 5 --data.validation_limit 3 --trainer.max_steps 6"
RUN += " --trainer.val_check_interval 4 --trainer.accumulate_grad_batches 2 --trainer.accelerator cpu"
RUN += " --trainer.enable_progress_bar false --model.activation_checkpointing true --model.backbone_lr 1e-3"
LAYOUTS = {
    "one": "--data.batch_size 2",
    "ddp": "--trainer.devices 2 --trainer.strategy ddp",
    "fsdp2": "--trainer.devices 2 --trainer.strategy fsdp2",
}


def launch(root, options, stop=None):
    """`stop` is (signal, rank, step): that rank sends itself the signal in the step after `step`."""
    argv = f"{RUN} {options} --trainer.default_root_dir {root} --ckpt_path last".split()
    if stop:
        argv += ["--trainer.callbacks", "stopping.Stop", "--trainer.callbacks.when", ",".join(map(str, stop))]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    environment.pop("MASTER_PORT", None)
    with (root.parent / "output").open("w+") as output:
        command = [sys.executable, "-m", "kvpop", "fit", *argv]
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=environment, start_new_session=True
        )
        try:
            process.wait(400)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return process.returncode, output.read()


def run(root, options):
    if "devices" not in options:
        fit(f"{RUN} {options} --trainer.default_root_dir {root} --ckpt_path last".split())
    else:
        code, output = launch(root, options)
        assert code == 0, output
    return read_checkpoint(root / "last.ckpt")


def logged(root):
    measures = {}
    for path in sorted(root.rglob("metrics.csv")):
        with path.open() as file:
            for row in csv.DictReader(file):
                kept = (name for name, value in row.items() if value and ("/" in name or "_lr" in name))
                measures |= {(int(row["step"]), name): float(row[name]) for name in kept}
    return measures


def assert_generates(checkpoint, folder):
    export_checkpoint(checkpoint, folder)
    model = tiny_model()
    with attach(model, folder) as cache:
        assert greedy(model, cache, tokens(40))[1].isfinite().all()


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        ("one", "--model.scorer mlstm"),
        pytest.param("ddp", "--model.backbone lora", marks=pytest.mark.slow),
        pytest.param("fsdp2", "--model.scorer mlstm", marks=pytest.mark.slow),
        pytest.param("fsdp2", "--model.backbone full", marks=pytest.mark.slow),
    ],
)
def test_six_steps_equal_three_a_kill_and_three(tmp_path, layout, model):
    options = f"{LAYOUTS[layout]} {model} --checkpoint_every 3"
    whole = run(tmp_path / "whole", options)
    code, output = launch(tmp_path / "broken", options, stop=(int(signal.SIGKILL), 0, 3))
    assert code == -signal.SIGKILL, output
    middle = read_checkpoint(shutil.copy(tmp_path / "broken/last.ckpt", tmp_path / "middle.ckpt"))
    resumed = run(tmp_path / "broken", options)

    assert (middle["global_step"], resumed["global_step"]) == (3, 6)
    torch.testing.assert_close(resumed["state_dict"], whole["state_dict"], atol=0, rtol=0)
    expected, actual = logged(tmp_path / "whole"), logged(tmp_path / "broken")
    assert {(3, "train/loss"), (3, "val/kl"), (5, "val/kl"), (5, "scorer_lr")} <= set(actual)
    assert {key: expected[key] for key in actual} == actual
    if "backbone" not in model:
        assert all(name.startswith("distiller.scorer.") for name in middle["state_dict"])
    for checkpoint in (middle, resumed):
        assert_generates(checkpoint, tmp_path / "export")

    # Two ranks with one row each against one rank with two. Adam's first moment is the gradients' own average.
    alone = run(tmp_path / "alone", f"{LAYOUTS['one']} {model}")
    moments = [
        [entry["exp_avg"] for entry in each["optimizer_states"][0]["state"].values()]
        for each in (whole, alone)
    ]
    assert_close(*moments)
    assert logged(tmp_path / "alone") == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_sigterm_on_one_rank_saves_and_one_device_can_go_on(tmp_path):
    root, options = tmp_path / "run", "--model.backbone lora --trainer.precision bf16-mixed"
    code, output = launch(root, f"{LAYOUTS['fsdp2']} {options}", stop=(int(signal.SIGTERM), 1, 2))
    assert code == 128 + signal.SIGTERM and "--ckpt_path last" in output, output
    assert read_checkpoint(root / "last.ckpt")["global_step"] == 3
    resumed = run(root, "--trainer.strategy auto --trainer.accumulate_grad_batches 4")
    assert resumed["global_step"] == 6 and resumed["kvpop"]["export"]["tuning"] == "lora"
    assert sorted(step for step, name in logged(root) if name == "train/kl") == list(range(6))
    assert_generates(resumed, tmp_path / "export")
