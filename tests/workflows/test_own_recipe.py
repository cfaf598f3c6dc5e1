"""`kvpop fit MODEL`, with no data and no settings."""

import shlex
from pathlib import Path

import pytest

import kvpop
from kvpop import KvpopError
from kvpop.cli.main import main
from kvpop.cli.serve import parser_of_serve
from kvpop.data.quoting import quoting_records
from kvpop.eval.statistics import IntervalEstimate
from kvpop.eval.verdict import TriedSize, Verdict
from kvpop.export import read_export
from kvpop.hf.tiny import tiny_model, tiny_tokenizer

SHORT = {"length": 256, "max_steps": 2, "calibration_documents": 1, "enable_progress_bar": False}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_last_third_of_each_document_only_quotes_the_rest():
    records = quoting_records(tiny_tokenizer(), 16, 3000)
    assert records == quoting_records(tiny_tokenizer(), 16, 3000)
    assert sum("messages" in record for record in records) == 4
    for record in records:
        if "text" in record:
            text = record["text"]
            assert 2700 < len(text.encode()) <= 3000
            assert set(text[2100:].splitlines()[1:]) <= set(text[:2000].splitlines())
        else:
            *earlier, question, answer = (message["content"] for message in record["messages"])
            assert question.startswith("Say again") and answer.splitlines()[0] in "".join(earlier[:-2])


def test_a_loaded_model_alone_gives_scorers_and_lines_that_run(capsys):
    model = tiny_model()
    run = kvpop.fit(model, **SHORT)
    printed = capsys.readouterr()
    assert "takes roughly" in printed.err and str(run.verdict) in printed.out
    assert run.verdict.scorers == Path("runs/tiny-llama/scorers")
    assert not list(Path("runs/tiny-llama").glob("features*"))
    assert "which makes its own text" in (run.verdict.scorers / "README.md").read_text()
    attach_line, serve_line = (line.strip() for line in str(run.verdict).splitlines()[-2:])
    names = {"kvpop": kvpop, "model": model}
    exec(f"{attach_line} pass", names)
    assert parser_of_serve().parse_known_args(shlex.split(serve_line)[2:])[0].memory == run.verdict.memory


def test_the_command_adds_a_users_text_and_goes_on_after_a_stop(capsys):
    Path("mine.txt").write_text("My own words, many times over. " * 200)
    flags = ["--data", "mine.txt", "--data.length=256", "--model.calibration_documents=1"]
    main(["fit", "tiny:llama", *flags, "--trainer.max_steps=2"])
    main(["fit", "tiny:llama", *flags, "--trainer.max_steps=3", "--ckpt_path=last"])
    assert "on 32 documents" in capsys.readouterr().err
    written = max(Path("runs/tiny-llama").rglob("config.yaml")).read_text()
    assert "quotes itself" in written and "mine.txt" in written
    assert read_export(Path("runs/tiny-llama/scorers")).config.training["steps"] == 3


def test_a_run_that_named_its_text_still_goes_on_from_its_checkpoint_alone():
    first = kvpop.fit(
        "tiny:llama", "builtin:docs", budget=64, train_limit=2, validation_limit=1, devices=1, **SHORT
    )
    assert kvpop.fit("tiny:llama", ckpt_path=first.checkpoint, max_steps=3).verdict is None


def test_a_folder_in_the_exports_place_is_refused_before_training():
    Path("out/scorers").mkdir(parents=True)
    Path("out/scorers/notes.txt").write_text("Mine.")
    with pytest.raises(KvpopError, match=r"notes\.txt|scorers"):
        kvpop.fit("tiny:llama", output="out", **SHORT)
    assert not Path("out/last.ckpt").exists()


@pytest.mark.parametrize(
    ("shares", "memory", "words"), [((0.6, 0.96, 1), 20, "smallest"), ((0.5, 0.7, 0.9), 40, "None")]
)
def test_the_verdict_names_the_smallest_size_that_keeps_enough(shares, memory, words):
    sizes = [
        TriedSize(320 // size, size, IntervalEstimate(share))
        for size, share in zip((10, 20, 40), shares, strict=True)
    ]
    verdict = Verdict("my model", Path("runs/x"), 4096, 4, sizes, helps=True, dtype="float32")
    assert verdict.memory == memory and words in str(verdict) and "serve 'my model'" in str(verdict)


@pytest.mark.parametrize(("has_units", "dtype"), [(False, "float32"), (True, "bfloat16")])
def test_a_cpu_with_bf16_units_trains_and_judges_in_bf16(has_units, dtype, monkeypatch):
    monkeypatch.setattr("kvpop.workflows.own_recipe._has_bf16_units", lambda device: has_units)
    verdict = kvpop.fit("tiny:llama", accelerator="cpu", **SHORT).verdict
    precision = read_export(verdict.scorers).config.training["config"]["trainer"]["precision"]
    assert (precision == "bf16-mixed", verdict.dtype) == (has_units, dtype)
