"""Finished work outlives a stop, a second run, a full disk and an upgrade, and is never another model's."""

import json
import os
import resource
import runpy
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import attach, tokens

from kvpop.errors import KvpopError
from kvpop.eval.worker import Worker
from kvpop.files import exclusive
from kvpop.hf.tiny import tiny_model, tiny_tokenizer
from kvpop.train.checkpoint import read_checkpoint
from kvpop.train.module import ScorerTraining
from kvpop.workflows import generate

RELEASED = Path(__file__).parents[1] / "fixtures" / "stored-v1"
WRITER = runpy.run_path(str(RELEASED / "write.py"))
FIT = ("fit", "--config", "debug", "--trainer.max_steps", 3)
CACHE = ("--model", "tiny:llama", "--policy", "streaming", "--budget", 48, "--protect_prompt", "false")
EVAL = ("eval", *CACHE, "--data", "builtin:held-out", "--length", 96, "--limit", 2, "--output", "out")
BATCH = ("generate", *CACHE, "--batch", "prompts.jsonl", "--max_new_tokens", 4, "--temperature", 1)
TRACES = ("traces", "--model", "tiny:llama", "--prompts", "prompts.jsonl", "--max_new_tokens", 2)


@pytest.fixture(autouse=True)
def prompts(kvpop):
    Path("prompts.jsonl").write_text("".join(f'{{"prompt": "Count to {n}."}}\n' for n in range(5)))


@contextmanager
def files_of_at_most(size):
    """Writes fail as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def save_model(scale):
    model = tiny_model()
    model.lm_head.weight.data *= scale
    model.save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")


def test_ctrl_c_in_fit_saves_the_step_in_hand(kvpop, monkeypatch):
    step, before = ScorerTraining.training_step, signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupted(module, *args):
        if module.global_step == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return step(module, *args)

    monkeypatch.setattr(ScorerTraining, "training_step", interrupted)
    with pytest.raises(SystemExit, match="130"):
        kvpop(*FIT)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert read_checkpoint(Path("runs/debug/last.ckpt"))["global_step"] == 2


def test_a_stopped_batch_goes_on_to_the_same_replies(kvpop, refused, monkeypatch, capsys):
    expected, calls, complete = kvpop(*BATCH).out, [], generate.complete

    def interrupted(*args):
        calls.append(len(args[2]))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return complete(*args)

    monkeypatch.setattr(generate, "complete", interrupted)
    Path("replies.jsonl").write_text("earlier")
    with pytest.raises(SystemExit, match="130"):
        kvpop(*BATCH, "--batch_size", 2, "--output", "replies.jsonl")
    assert "2 replies are in replies.jsonl.partial" in capsys.readouterr().err
    assert "other prompts, model or settings" in refused(*BATCH, "--seed", 1, "--output", "replies.jsonl")
    assert Path("replies.jsonl").read_text() == "earlier"
    kvpop(*BATCH, "--output", "replies.jsonl")
    assert (Path("replies.jsonl").read_text(encoding="utf-8"), calls) == (expected, [2, 2, 3])
    assert sorted(path.name for path in Path().iterdir()) == ["prompts.jsonl", "replies.jsonl"]


@pytest.mark.parametrize(
    ("command", "path"),
    [
        (FIT, "runs/debug/last.ckpt"),
        (EVAL, "out/rows.jsonl"),
        ((*BATCH, "--output", "a"), "a"),
        ((*TRACES, "--output", "a"), "a"),
    ],
)
def test_two_runs_cannot_share_an_output(refused, command, path):
    with exclusive(Path(path)):
        assert f"Another run is writing {path}" in refused(*command)


def test_a_damaged_checkpoint_is_refused(kvpop, refused):
    kvpop(*FIT)
    path = Path("runs/debug/last.ckpt")
    weight = max(read_checkpoint(path)["state_dict"].values(), key=len).numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))
    assert "last.ckpt is damaged" in refused("export", "runs/debug", "scorers")
    assert "last.ckpt is damaged" in refused(*FIT, "--ckpt_path", "last")


def test_a_full_disk_gives_one_message_and_leaves_the_earlier_file(kvpop, refused):
    kvpop(*FIT)
    kvpop("export", "runs/debug", "scorers")
    kvpop(*EVAL)
    with attach(tiny_model(), "scorers") as cache:
        cache.prefill(tokens(50))
        cache.save("cache")
        with files_of_at_most(3000), pytest.raises(KvpopError, match="Cannot write cache"):
            cache.save("cache")
        cache.load("cache")
    with files_of_at_most(Path("out/rows.jsonl").stat().st_size + 50):
        exporting, evaluating = refused("export", "runs/debug", "scorers"), refused(*EVAL, "--seed", 1)
    assert exporting.startswith("Cannot write scorers") and evaluating.startswith(
        "Cannot write out/rows.jsonl"
    )
    assert "scorers" in kvpop(*EVAL, "--seed", 1, "--policy", "scorers").out


def test_kernels_compile_with_nowhere_to_keep_them(monkeypatch):
    from kvpop.kernels.cpu_compile import compiled

    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    assert compiled(lambda number: number + 1)(1) == 2


def test_a_model_edited_in_place_gets_rows_and_traces_of_its_own(kvpop, refused):
    tables = set()
    for scale in (1, 2):
        save_model(scale)
        kvpop(*EVAL, "--model", "model")
        tables.add(Path("out/summary.csv").read_text())
    assert len(tables) == 2
    kvpop(*TRACES, "--model", "model", "--output", "traces.jsonl")
    shutil.copytree("model", "moved")
    assert "0 of them new" in kvpop(*TRACES, "--model", "moved", "--output", "traces.jsonl").out
    save_model(3)
    assert "another model" in refused(*TRACES, "--model", "model", "--output", "traces.jsonl")


def test_traces_of_other_prompts_are_not_added_to(kvpop, refused):
    kvpop(*TRACES, "--output", "traces.jsonl")
    Path("sums.jsonl").write_text('{"prompt": "6 times 7?"}')
    assert "changed or gone" in refused(*TRACES, "--prompts", "sums.jsonl", "--output", "traces.jsonl")


@pytest.mark.parametrize("damage", [{"score": "high"}, {"score": None}, {"score": -1}, {"nbytes": []}])
def test_a_damaged_row_is_named(kvpop, refused, damage):
    kvpop(*EVAL)
    first, *rest = Path("out/rows.jsonl").read_text().splitlines(keepends=True)
    Path("out/rows.jsonl").write_text("".join([json.dumps(json.loads(first) | damage), "\n", *rest]))
    assert "rows.jsonl, row 1, has " in refused(*EVAL)


def test_a_label_cannot_drive_the_terminal(refused):
    assert "'\\x1b[2J' cannot be printed" in refused(*EVAL, "--policy", "\x1b[2J=streaming")


def test_what_the_first_release_stored_is_still_used(kvpop, monkeypatch):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    monkeypatch.delattr(Worker, "_generated")
    assert "streaming" in kvpop(*WRITER["EVAL"], "--protect_prompt", "true").out
    assert "1 of them new" in kvpop(*WRITER["TRACES"], "--samples", 2).out
    with attach(tiny_model(), WRITER["Aged"](), 14) as cache:
        cache.load("aged.safetensors")
        assert cache.get_seq_length() == 20
    policy = "triattention:calibration=queries.safetensors"
    with attach(tiny_model(), policy) as cache:
        assert cache.prefill(tokens(50)).isfinite().all()
    other = tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 77.0})
    with attach(other, policy) as cache, pytest.raises(KvpopError, match="other RoPE"):
        cache.prefill(tokens(50))


def test_what_the_second_release_stored_is_still_used(kvpop, monkeypatch):
    folder = RELEASED.with_name("release-8382917")
    writer = runpy.run_path(str(folder / "write.py"))
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    monkeypatch.delattr(Worker, "_teacher_forced")
    assert "scorers, 4 bits" in kvpop(*writer["EVAL"]).out
    assert "2 of them new" in kvpop(*writer["TRACES"], "--samples", 2).out
    stopped = Path("replies.jsonl.partial")
    first = json.loads(stopped.read_text()) | {"text": "from before"}
    stopped.write_text(json.dumps(first) + "\n")
    kvpop(*writer["GENERATE"])
    replies = [json.loads(line)["text"] for line in Path("replies.jsonl").read_text().splitlines()]
    assert len(replies) == 2 and replies[0] == "from before"


@pytest.mark.parametrize("stored_by", ["the first release", "this one"])
def test_a_new_version_number_loses_no_row(kvpop, monkeypatch, stored_by):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    if stored_by == "this one":
        shutil.rmtree("results")
        kvpop(*WRITER["EVAL"], "--protect_prompt", "true")
    monkeypatch.setattr("kvpop.__version__", "7.0.0")
    monkeypatch.setattr("kvpop.eval.grid.__version__", "7.0.0")
    monkeypatch.delattr(Worker, "_generated")
    assert "streaming" in kvpop(*WRITER["EVAL"], "--protect_prompt", "true").out
