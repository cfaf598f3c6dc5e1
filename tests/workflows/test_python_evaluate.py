"""`kvpop.evaluate` and `kvpop.plan`."""

import json
from pathlib import Path
from statistics import fmean

import pytest
import torch
from support import tokens, untrained_export

import kvpop
from kvpop import KvpopError
from kvpop.cli.main import main
from kvpop.hf.tiny import tiny_model
from kvpop.policy import Allocation

TEXTS = [{"text": " ".join(str(row * step**2) for step in range(60))} for row in range(1, 17)]
SMALL = {"budget": 24, "window": 8, "length": 64, "limit": 3, "protect_prompt": False}


class Newest(kvpop.Policy):
    sign = 1

    def score(self, tokens):
        return self.sign * tokens.positions


def scores(report, policy):
    return [row.score for row in report.rows if row.policy == policy]


def test_it_returns_the_commands_rows():
    Path("texts.jsonl").write_text("\n".join(map(json.dumps, TEXTS)))
    flags = [f"--{name}={value}" for name, value in SMALL.items()]
    main(
        [
            "eval",
            "--model=tiny:llama",
            "--policy=snapkv",
            "--data=texts.jsonl",
            "--device=cpu",
            "--output=out",
            *flags,
        ]
    )
    stored = [json.loads(line) for line in Path("out/rows.jsonl").read_text().splitlines()]
    report = kvpop.evaluate(tiny_model(), "snapkv", data=TEXTS, **SMALL)
    assert scores(report, "snapkv") == [row["score"] for row in stored if row["policy"] == "snapkv"]
    assert "| snapkv |" in report.table == str(report) and "&lt;table" in report._repr_html_()
    report.save("saved")
    assert Path("saved/table.md").read_text() == report.table


@pytest.mark.parametrize("family", ["granitemoehybrid", "nemotron_h", "jamba", "falcon_h1"])
def test_a_mamba_hybrid_differs_from_the_dense_one_only_by_eviction(family):
    tight, roomy = (
        kvpop.evaluate(tiny_model(family), "streaming", data=TEXTS, bits=16, **SMALL | {"budget": budget})
        for budget in (24, 63)
    )
    assert 0 <= fmean(scores(roomy, "streaming")) < fmean(scores(tight, "streaming")) / 20


def test_a_policy_may_be_an_object_whose_rows_are_never_stale():
    policy, settings = Newest(), {"data": TEXTS, "output": "out", "device": "cpu"} | SMALL
    first = kvpop.evaluate("tiny:llama", {"mine": policy, "theirs": "streaming"}, **settings)
    assert scores(first, "mine") == scores(first, "theirs")
    policy.sign = -1
    assert scores(kvpop.evaluate("tiny:llama", {"mine": policy}, **settings), "mine") != scores(first, "mine")


def test_another_adapter_is_another_model_and_one_on_the_head_is_refused():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    model, settings = peft.get_peft_model(tiny_model(), config), {"data": TEXTS, "output": "out"} | SMALL
    model.add_adapter("other", config)
    with pytest.raises(KvpopError, match="training mode"):
        kvpop.evaluate(model, "random", **settings)
    first = scores(kvpop.evaluate(model.eval(), "random", **settings), "random")
    model.set_adapter("other")
    assert scores(kvpop.evaluate(model, "random", **settings), "random") != first
    with pytest.raises(KvpopError, match="Merge it first"):
        kvpop.evaluate(
            peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules=["lm_head"])).eval(),
            "random",
            **settings,
        )


def test_a_suite_by_name_with_records_as_its_problems():
    problems = [{"problem": "1 + 1?", "answer": "2"}]
    settings = {"data": problems, "max_new_tokens": 3, "samples": 1, "device": "cpu"}
    report = kvpop.evaluate("tiny:qwen3", "recency", config="random-attention-math500", **settings)
    assert {(row.task, row.budget) for row in report.rows} == {("math500", None), ("math500", 1088)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy": None}, "at least one policy"),
        ({"policy": Newest}, "an instance of kvpop.Policy"),
        ({"lenght": 9}, "Choose from: length"),
        ({"dtype": "bfloat16"}, "runs where and as it is"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(KvpopError, match=message):
        kvpop.evaluate(tiny_model(), **{"policy": "random", "data": TEXTS} | SMALL | settings)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("llama", ""),
        ("llama", "snapkv"),
        ("llama", "mlstm"),
        ("gemma2", "mlp"),
        ("qwen3_next", "mlp"),
        ("nemotron_h", "mlp"),
    ],
)
def test_the_planned_bytes_are_the_caches(family, kind, tmp_path):
    model = tiny_model(family)
    uneven = Allocation.of([[1, 5], [3, 0]])
    policy = untrained_export(model, kind, tmp_path / "scorers", uneven) if kind.startswith("ml") else kind
    plan = kvpop.plan(
        f"tiny:{family}", policy=policy, budget=[40, 100], length=200, dtype="float32", gpu="1GB"
    )
    dense, *sizes = plan.sizes
    assert len(sizes) == (2 if kind == "snapkv" else 6) and plan.budget is None
    for size in sizes:
        with kvpop.attach(model, policy or "streaming", size.budget, bits=size.bits) as cache:
            cache.prefill(tokens(3))
            assert cache.nbytes == size.nbytes
        assert size.requests == (9 * 10**8 - 4 * model.num_parameters()) // size.nbytes
    if family == "llama":
        assert dense.nbytes == 200 * 2 * 2 * 2 * 16 * 4


def test_a_real_shape_from_its_config_alone(capsys):
    main(["plan", "random:qwen3-4b", "--length", "32768", "--budget", "2048", "--bits", "16"])
    printed = capsys.readouterr().out
    assert "weights take 8.0 GB" in printed and ["dense", "16", "4.8", "GB", "13"] in map(
        str.split, printed.splitlines()
    )


@torch.no_grad()
def test_the_size_that_it_finds_holds_on_other_text_and_a_looser_limit_takes_less():
    model = tiny_model()
    strict, loose = (
        kvpop.plan(model, policy="streaming", data=TEXTS[:8], length=128, bits=[8, 4], max_kl=limit)
        for limit in (0.1, 0.6)
    )
    assert loose.nbytes < strict.nbytes < strict.sizes[0].nbytes
    assert f"'streaming', budget={strict.budget}, bits={strict.bits})" in strict.line in str(strict)
    for plan, limit in ((strict, 0.1), (loose, 0.6)):
        size = {"budget": plan.budget, "bits": plan.bits, "protect_prompt": "own"}
        report = kvpop.evaluate(model, "streaming", data=TEXTS[8:], length=128, last=32, **size)
        assert fmean(scores(report, f"streaming, {plan.bits} bits")) <= limit


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_kl": 0.1}, "give all three"),
        ({"data": TEXTS[:1], "max_kl": 0.1}, "takes 4 documents"),
        ({"data": TEXTS, "max_kl": 1e-12, "bits": 4}, "No cache smaller than the dense"),
        ({"policy": "pretrained"}, "none for a model with"),
    ],
)
def test_a_plan_that_cannot_be_made(settings, message):
    with pytest.raises(KvpopError, match=message):
        kvpop.plan(tiny_model(), **{"policy": "streaming", "length": 128} | settings)
