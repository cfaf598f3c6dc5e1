import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from support import fit

from kvpop.cli.fit import parse_config
from kvpop.train.checkpoint import read_checkpoint

ROOT = Path(__file__).parent.parent
QUIET = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false", "--data.validation_limit=2"]
LAST = Path("runs/debug/last.ckpt")
TIMEOUT = 240
# Starts the tasks of one node, notes their ids for scancel, and returns their highest status.
SRUN = """
shift
tasks=()
for ((rank = 0; rank < SLURM_NTASKS; rank++)); do
    SLURM_PROCID=$rank SLURM_LOCALID=$rank SLURM_NODEID=0 "$@" &
    tasks+=($!)
done
echo "${tasks[@]}" > tasks
highest=0
for task in "${tasks[@]}"; do
    wait "$task"
    status=$?
    ((status > highest)) && highest=$status
done
exit $highest
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}")


def stand_in(name, body):
    path = Path("bin") / name
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def launched(script, *arguments, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    process = subprocess.Popen([ROOT / "train" / script, *arguments], env=environment, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait(TIMEOUT)


def slurm_job(*flags, tasks=1):
    """The batch script, with stand-ins for SLURM's commands."""
    stand_in("srun", SRUN)
    stand_in("scancel", '[[ $* == "--signal=TERM 77" ]] && kill -TERM $(cat tasks)')
    stand_in("scontrol", 'echo "$@" >> requeued')
    slurm = {"JOB_ID": 77, "JOB_NAME": "kvpop", "JOB_NUM_NODES": 1, "NTASKS": tasks, "NTASKS_PER_NODE": tasks}
    variables = {f"SLURM_{name}": value for name, value in slurm.items()}
    return launched(
        "slurm.sh", "debug", *flags, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), **variables
    )


def wait_for(path, process):
    deadline = time.monotonic() + TIMEOUT
    while not path.exists():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)


def test_the_one_node_launcher_resumes():
    stand_in("kvpop", 'printf "%s\\n" "$@" > arguments')
    for steps in (1, 2):
        with launched("node.sh", "debug", *QUIET, f"--trainer.max_steps={steps}") as launcher:
            assert launcher.wait(TIMEOUT) == 0
        command, *arguments = Path("arguments").read_text().splitlines()
        assert command == "fit"
        assert (parse_config(arguments).resumes is not None) == (steps == 2)
        assert read_checkpoint(fit(arguments).checkpoint)["global_step"] == steps


@pytest.mark.slow
def test_two_torchrun_nodes_equal_one_process_with_twice_the_batch():
    flags = [*QUIET, "--trainer.max_steps=3"]
    cluster = {"NODES": 2, "DEVICES": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with (
        launched("torchrun.sh", "debug", *flags, NODE_RANK=0, **cluster) as first,
        launched("torchrun.sh", "debug", *flags, NODE_RANK=1, **cluster) as second,
    ):
        assert (first.wait(TIMEOUT), second.wait(TIMEOUT)) == (0, 0)
    fit(["--config=debug", *flags, "--data.batch_size=2", "--trainer.default_root_dir=alone"])
    together, alone = (read_checkpoint(path)["state_dict"] for path in (LAST, Path("alone/last.ckpt")))
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_four_torchrun_ranks_equal_one_at_the_same_global_batch(strategy):
    flags = [*QUIET, "--trainer.max_steps=3"]
    cluster = {
        "NODES": 1,
        "NODE_RANK": 0,
        "DEVICES": 4,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    with launched("torchrun.sh", "debug", *flags, f"--trainer.strategy={strategy}", **cluster) as ranks:
        assert ranks.wait(TIMEOUT) == 0
    fit(["--config=debug", *flags, "--data.batch_size=4", "--trainer.default_root_dir=alone"])
    together, alone = (read_checkpoint(path) for path in (LAST, Path("alone/last.ckpt")))
    assert together["kvpop"]["export"]["training"]["config"]["trainer"]["devices"] == 4
    torch.testing.assert_close(together["state_dict"], alone["state_dict"], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_slurm_job_saves_requeues_and_resumes(capfd):
    with slurm_job(*QUIET, "--trainer.max_steps=100000", "--checkpoint_every=2", tasks=2) as job:
        wait_for(LAST, job)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(TIMEOUT) == 0
    step = read_checkpoint(LAST)["global_step"]
    said = capfd.readouterr().err
    assert f"Stopped by SIGTERM after step {step}." in said and "auto-requeueing" not in said

    with slurm_job(*QUIET, f"--trainer.max_steps={step + 1}") as job:
        assert job.wait(TIMEOUT) == 0
    assert read_checkpoint(LAST)["global_step"] == step + 1
    # A run that started afresh would have a second number.
    assert sorted(Path().rglob("*.ckpt")) == [LAST, LAST.with_name("run-1.ckpt")]
    assert Path("requeued").read_text() == "requeue 77\n"


def test_a_slurm_job_that_fails_is_not_requeued():
    stand_in("kvpop", "exit 2")
    with slurm_job() as job:
        assert job.wait(TIMEOUT) == 2
    assert not Path("requeued").exists()


def test_a_slurm_job_that_finishes_after_the_warning_is_not_requeued():
    stand_in(
        "kvpop",
        "trap 'exit 0' TERM; until [[ -s tasks ]]; do :; done; touch ready; while sleep 0.05; do :; done",
    )
    with slurm_job() as job:
        wait_for(Path("ready"), job)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(TIMEOUT) == 0
    assert not Path("requeued").exists()


@pytest.mark.parametrize(
    ("script", "arguments", "message"),
    [
        ("node.sh", [], "Give a config"),
        ("torchrun.sh", ["debug"], "NODES: Set it to the number of machines"),
        ("slurm.sh", ["debug"], "with sbatch"),
    ],
)
def test_a_launcher_names_what_is_missing(script, arguments, message, capfd):
    with launched(script, *arguments, NODES="", SLURM_JOB_ID="") as launcher:
        assert launcher.wait(TIMEOUT) == 1
    assert message in capfd.readouterr().err
