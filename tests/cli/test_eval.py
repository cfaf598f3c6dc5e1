import csv
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import attach, tokens, untrained_export

from kvpop.cli.eval import parse_settings
from kvpop.eval.arms import Arm, Labelled, PolicySet
from kvpop.eval.settings import PolicyArgs
from kvpop.eval.tasks import TASKS
from kvpop.eval.worker import Worker
from kvpop.hf.layers import placement_of
from kvpop.hf.tiny import tiny_model
from kvpop.named_configs import SUITES
from kvpop.policy import Budget

SMALL = (
    "eval",
    "--model",
    "tiny:llama",
    "--window",
    8,
    "--length",
    96,
    "--limit",
    3,
    "--data",
    "builtin:docs",
)
DOCS = Path(__file__).parents[2] / "docs"


def rows(folder):
    records = map(json.loads, Path(folder, "rows.jsonl").read_text().splitlines())
    return sorted(records, key=lambda record: record["key"])


def reported(folder):
    with Path(folder, "rows.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def problems(kvpop):
    questions = ["What is 2 + 2?", "And three times eleven, please?", "One?"]
    Path("sums.jsonl").write_text(
        "".join(json.dumps({"question": q, "answer": "#### 4"}) + "\n" for q in questions)
    )
    return (
        *("eval", "--model", "tiny:llama", "--task", "gsm8k", "--data", "sums.jsonl", "--policy", "snapkv"),
        *(
            "--budget",
            48,
            "--window",
            8,
            "--protect_prompt",
            8,
            "--max_new_tokens",
            12,
            "--temperature",
            1,
            "--samples",
            2,
        ),
    )


def test_every_policy_gets_the_same_slots_and_seeds_and_its_own_protection(kvpop):
    kvpop(
        "calibrate", "--model", "tiny:llama", "--data", "builtin:docs", "--length", 64, "--output", "queries"
    )
    policies = ["streaming", "recency", "h2o", "tova", "snapkv", "rkv", "vase", "oracle"]
    kvpop(
        *SMALL,
        "--policy",
        *policies,
        "tri=triattention:calibration=queries",
        "--budget",
        32,
        48,
        "--seed",
        0,
        1,
        "--output",
        "out",
    )
    table = reported("out")
    assert len(table) == 10 * 2 * 2 * 3
    assert all(row["peak_slots"] == row["budget"] and float(row["score"]) > 0 for row in table)
    assert len({(row["window"], row["sinks"]) for row in table}) == 1
    assert {row["policy"] for row in table if row["protect_prompt"] == "True"} == {"random", "recency"}
    # Only random and vase depend on the seed, and recency is streaming once protection is equal.
    assert len(rows("out")) == (8 + 2 * 2) * 2 * 3
    mean = {
        name: sum(float(row["score"]) for row in table if row["policy"] == name)
        for name in ("oracle", "random")
    }
    assert mean["oracle"] < mean["random"]


def test_the_table_says_what_differs(kvpop):
    printed = kvpop(*SMALL, "--policy", "streaming", "--budget", 32, "--protect_prompt", "own").out
    assert "protect" in printed.lower().rpartition("streaming")[0]


def test_the_batch_size_and_a_kill_change_no_row(kvpop, problems, monkeypatch):
    kvpop(*problems, "--batch_size", 4, "--output", "whole")
    assert {row["policy"] for row in rows("whole")} == {"dense", "random", "snapkv"}
    assert len({row["text"] for row in rows("whole") if row["policy"] == "dense"}) == 6
    lines = Path("whole/rows.jsonl").read_text().splitlines(keepends=True)
    Path("killed").mkdir()
    Path("killed/rows.jsonl").write_text("".join(lines[:7]) + lines[7][:90])
    computed, generated = [], Worker._generated
    monkeypatch.setattr(
        Worker, "_generated", lambda *args: (computed.extend(args[1].items), generated(*args))[1]
    )
    for _ in range(2):
        kvpop(*problems, "--batch_size", 1, "--output", "killed")
        assert rows("killed") == rows("whole") and len(computed) == 18 - 7


def test_two_devices_give_the_rows_of_one(kvpop, problems):
    kvpop(*problems, "--output", "one")
    kvpop(*problems, "--output", "two", "--device", "cpu", "cpu")
    assert rows("two") == rows("one")


def test_a_probe_protects_its_opening_and_plants_its_fact(kvpop):
    probe = ("--task", "planted-fact", "--length", 256, "--limit", 2, "--budget", 112, "--window", 8)
    kvpop(
        "eval",
        "--model",
        "tiny:llama",
        *probe,
        "--policy",
        "planted:heads=1",
        "planted:heads=2",
        "--output",
        "out",
    )
    assert sorted((row["policy"], row["evicted"]) for row in rows("out"))[::2] == [
        ("dense", False),
        ("planted:heads=1", True),
        ("planted:heads=2", True),
        ("random", True),
    ]


def test_state_can_be_charged_to_the_budget(kvpop):
    untrained_export(tiny_model(), "mlstm", Path("stateful"))
    kvpop(*SMALL, "--policy", "stateful", "--charge_state", "--output", "out")
    usage = {row["policy"]: (row["budget"], row["peak_slots"], row["nbytes"]) for row in rows("out")}
    # 8 x 9 + 1 floats a head are 292 bytes, and a slot takes 140.
    assert usage["stateful"][:2] == (32, 29) and usage["stateful"][2] <= usage["random"][2]


def test_a_charged_policy_protects_as_much_as_the_others():
    assert Arm("", "", 0, 128, Budget(100, window=16, protect_prompt=True)).protected(None) == 56


def test_the_policy_in_the_docs_runs_and_an_edit_outdates_its_rows(kvpop):
    (example,) = re.findall(
        r"```python\n(# value_norm.py\n.*?)```", (DOCS / "how-to/write-a-scorer.md").read_text(), re.DOTALL
    )
    command = (*SMALL, "--policy", "value_norm.py:ValueNorm", "--budget", 32, "--output", "out")
    for source in (example, example.replace("return ", "return -")):
        Path("value_norm.py").write_text(source)
        kvpop(*command)
    assert len({row["score"] for row in rows("out") if row["policy"] != "random"}) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--policy", "snapkv:intervall=3"), "snapkv:interval=VALUE"),
        (("--policy", "snapkv:interval=0"), "1 or more"),
        (("--policy", "triattention"), "calibration=VALUE"),
        (("--policy", "absent.py:Mine"), "Cannot import"),
        (("--policy", "json:loads"), "not a subclass"),
        (("--policy", "planted"), "suits none"),
        (("--policy", "a=h2o", "a=tova"), "share the label"),
        (("--task", "kll"), "Choose from"),
        (("--against", "mlp"), "none of the policies"),
        (("--limit", "passcode=3"), "--task does not name"),
        (("--budget", 96), "nothing would be evicted"),
        (("--protect_prompt", 30), "does not fit"),
        (("--device", "cuda:99"), "no device"),
    ],
)
def test_bad_input(refused, options, message):
    assert message in refused(*SMALL, "--policy", "h2o", "--budget", 32, "--output", "out", *options)
    assert not Path("out").exists()


def test_ablate_trains_each_variant_once(kvpop, refused, monkeypatch):
    grid = {
        "fit": {"config": "debug", "trainer": {"max_steps": 2}},
        "variants": {"mlp": {}, "with memory": {"model.scorer": "mlstm"}},
        "eval": {"length": 96, "limit": [2]},
        "seed": [5],
    }
    Path("grid.yaml").write_text(json.dumps(grid))
    command = ("ablate", "--config", "grid.yaml", "--validation", "builtin:held-out", "--output", "out")
    assert "Variant bad" in refused(*command, "--variants", '{"bad": {"model.budget": 3}}')
    assert "snapkvv" in refused(*command, "--eval", '{"policy": ["snapkvv"]}')
    assert "differ in model.window" in refused(*command, "--variants", '{"a": {}, "b": {"model.window": 9}}')
    assert not list(Path().rglob("*.ckpt"))
    first = kvpop(*command).out
    assert {(row["policy"], row["seed"]) for row in rows("out")} == {
        ("mlp", 5),
        ("with memory", 5),
        ("random", 5),
        ("random@mlp", 5),
    }
    monkeypatch.delattr("subprocess.run")
    assert first.endswith(kvpop(*command).out)


@pytest.mark.parametrize("name", SUITES.paths)
def test_every_suite_names_real_tasks_and_policies(name):
    suite = parse_settings(["--config", name])
    assert set(suite["task"]) <= {"kl", *TASKS}
    names = [name for name in suite["policy"] if "runs/" not in name]
    budgets = suite["budget"] or [256]
    rivals = PolicyArgs(policy=names, budget=budgets, sinks=suite["sinks"], window=suite["window"])
    arms = PolicySet(list(map(Labelled.parse, names))).arms(rivals, placement_of(tiny_model()))
    assert {arm.budget for arm in arms} == set(budgets)


@pytest.mark.parametrize(
    ("name", "kept", "samples"),
    [("math500", 1024, 2), ("gpqa", 2048, 4), ("competitions", 4096, 16), ("livecodebench", 3072, 4)],
)
def test_random_attentions_suites_keep_its_buffer_beside_its_budget(name, kept, samples):
    suite = parse_settings(["--config", f"random-attention-{name}"])
    assert (suite["budget"], suite["window"], suite["samples"]) == ([kept + 64], 64, samples)


def test_dms_runs_as_trained_beside_a_memory(kvpop):
    untrained_export(tiny_model(), "dms", Path("dms"))
    assert "Memory differs" in kvpop(*SMALL, "--policy", "dms", "--memory", "20kB").out


@pytest.mark.parametrize(
    "path", sorted((DOCS.parent / "configs/ablations").glob("*.yaml")), ids=lambda path: path.stem
)
def test_every_shipped_grid_passes_its_checks(refused, path, monkeypatch):
    tiny = path.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny:llama")
    Path("grid.yaml").write_text(tiny.replace("12MB", "140kB").replace("6MB", "70kB"))
    Path("text.txt").write_text("A short text, over and over. " * 80)
    monkeypatch.setattr(
        "kvpop.workflows.ablate.subprocess",
        SimpleNamespace(run=lambda *_, **__: SimpleNamespace(returncode=1)),
    )
    assert "Training in" in refused(
        "ablate", "--config", "grid.yaml", "--train", "text.txt", "--validation", "text.txt"
    )


def test_policies_in_equal_memory_get_the_slots_that_fit(kvpop):
    printed = kvpop(
        *SMALL, "--policy", "streaming", "tova", "--memory", "20kB", "--bits", 16, 4, "--output", "out"
    )
    found = {row["policy"]: row for row in rows("out")}
    assert set(found) == {"random", "streaming", "streaming, 4 bits", "tova"}
    assert all(row["nbytes"] <= 20_000 and row["budget"] == 35 for row in found.values())
    assert found["streaming, 4 bits"]["peak_slots"] == 96 and found["streaming"]["peak_slots"] == 35
    assert found["streaming, 4 bits"]["score"] < found["streaming"]["score"] / 5
    assert "streaming, 4 bits" in printed.out and "Memory differs" not in printed.out


def test_the_oracle_is_sized_like_any_policy(kvpop):
    kvpop(*SMALL, "--policy", "oracle", "--memory", "20kB", "--output", "out")
    sizes = {(row["policy"], row["peak_slots"]) for row in rows("out")}
    assert sizes == {("oracle, 4 bits", 96), ("random, 4 bits", 96), ("random", 35)}


def test_in_a_memory_each_policy_has_the_bits_that_attach_gives_it(kvpop):
    kvpop(
        *SMALL,
        "--policy",
        "streaming",
        "tova",
        "--memory",
        "16kB",
        "--against",
        "streaming",
        "--output",
        "out",
    )
    taken = {row["policy"]: row["nbytes"] for row in rows("out")}
    for policy, label in (("streaming", "streaming, 4 bits"), ("tova", "tova")):
        with attach(tiny_model(), policy, None, memory="16kB") as cache:
            cache.prefill(tokens(5))
            assert taken[label] == cache.nbytes


def test_sizes_that_cannot_be_met_are_refused(refused):
    assert "Give one of them" in refused(*SMALL, "--policy", "streaming", "--memory", "20kB", "--budget", 40)
    assert "work only at 16" in refused(*SMALL, "--policy", "tova", "--budget", 40, "--bits", 4)
    assert "Raise memory" in refused(*SMALL, "--policy", "streaming", "--memory", 900)
