import csv
import json
from pathlib import Path

import pytest

DEBUG = ("fit", "--config", "debug", "--trainer.max_steps", 3)


@pytest.mark.parametrize("scorer", ["mlp", "mlstm"])
def test_fit_export_generate_and_eval(kvpop, scorer):
    text = "".join(f"Line {n} says that {n} times {n} is {n * n}. " for n in range(4))
    Path("held-out.txt").write_text(text)
    assert "val/kl" in kvpop(*DEBUG, "--model.scorer", scorer, "--data.validation", "held-out.txt").out
    with next(Path("runs/debug").rglob("metrics.csv")).open() as file:
        logged = {name: float(value) for row in csv.DictReader(file) for name, value in row.items() if value}
    assert {"train/kl", "train/score_loss", "tokens_per_second", "lr", "val/kl", "val/recall"} <= set(logged)
    kvpop("export", "runs/debug/last.ckpt", "scorers")
    assert (
        "dense would hold"
        in kvpop("generate", "--policy", "scorers", "--prompt", "Hi", "--max_new_tokens", 70).err
    )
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
    (row,) = (row for row in json.loads(Path("results").read_text())["rows"] if row["policy"] == "scorers")
    assert row["kl"] == pytest.approx(logged["val/kl"], abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--config", "degub"), "neither a file nor a preset (debug"),
        (("--model.budget", 12), "not above sinks + window"),
        (("--model.budget", 192), "nothing would ever be evicted"),
        (("--model.scorer", "gru"), "mlp"),
        (("--model.buget", 99), "buget"),
        (("--model.scorer_lr", -1), "model.scorer_lr must be"),
        (("--model.keep_features", "kept"), "model.kl_weight must be 0"),
        (("--model.init_from", "nowhere"), "nowhere"),
        (("--trainer.precision", "bf16-true"), "bf16-mixed"),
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


def test_a_new_run_sets_an_earlier_checkpoint_aside(kvpop):
    kvpop(*DEBUG)
    earlier = Path("runs/debug/last.ckpt").read_bytes()
    kvpop(*DEBUG, "--seed_everything", 1)
    assert Path("runs/debug/earlier-1.ckpt").read_bytes() == earlier


def test_export_refuses_what_is_not_a_checkpoint(refused):
    import torch

    torch.save({"kvpop": Path("an object")}, "pickled.ckpt")
    Path("cut.ckpt").write_bytes(Path("pickled.ckpt").read_bytes()[:50])
    for name in ("pickled.ckpt", "cut.ckpt", "absent.ckpt"):
        assert name in refused("export", name, "scorers")
