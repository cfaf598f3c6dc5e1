import json
from statistics import median

import pytest
import torch

from kvpop import KvpopError
from kvpop.bench.environment import environment
from kvpop.bench.memory import peak_bytes
from kvpop.bench.report import build_report
from kvpop.bench.results import Figure, Ratio, Result, Target
from kvpop.bench.rivals import twin_of
from kvpop.bench.suite import check_model, select
from kvpop.bench.tables import print_report
from kvpop.bench.timing import interleaved
from kvpop.bench.workload import Workload
from kvpop.cli.bench import main
from kvpop.hf.tiny import tiny_model

SMOKE = ["--model", "tiny:llama", "--shrink", "32", "--rounds", "3", "--steps", "1", "--repeats", "2"]


def smoke_run(folder, device, *names):
    output = folder / "bench.json"
    main([*SMOKE, "--device", device, "--output", str(output), "--only", *names])
    report = json.loads(output.read_text())
    assert list(report["measurements"]) == list(names)
    for measurement in report["measurements"].values():
        medians = {figure["name"]: figure["median"] for figure in measurement["figures"]}
        assert list(medians.values()) == [median(figure["samples"]) for figure in measurement["figures"]]
        for ratio in measurement["ratios"]:
            above, below = medians[ratio["numerator"]], medians[ratio["denominator"]]
            assert ratio["value"] == (above / below if below else None)
            assert ratio["met"] is None
    return report


def test_a_smoke_run_reports_every_ratio_and_judges_none(tmp_path, device, capsys):
    report = smoke_run(tmp_path, device, "position", "dense", "policies", "prefill-time")
    assert (report["format"], report["format_version"]) == ("kvpop-bench", 1)
    assert report["environment"]["device"] == device
    assert {"kvpop", "torch", "transformers"} <= set(report["environment"]["versions"])
    ratios = [ratio for measurement in report["measurements"].values() for ratio in measurement["ratios"]]
    policies = ("mlp", "mlstm", "random")
    assert [(ratio["numerator"], ratio["denominator"]) for ratio in ratios] == [
        *((f"{name} at 250{kind}", f"{name} at 31{kind}") for name in policies for kind in ("", ", cache")),
        ("dense", "mlp"),
        ("dense", "mlstm"),
        *((name, "streaming") for name in policies),
        ("mlp, 3,125 tokens", "mlp, 312 tokens"),
    ]
    assert [ratio["value"] for ratio in ratios if ratio["name"].endswith("cache")] == [1, 1, 1]
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("random weights", "not judged", "at least 3"))


@pytest.mark.slow
def test_prefill_memory_is_measured_at_both_lengths(tmp_path, device):
    figures = smoke_run(tmp_path, device, "prefill-memory")["measurements"]["prefill-memory"]["figures"]
    assert [figure["name"] for figure in figures] == ["mlp, 31 tokens", "mlp, 250 tokens"]


def test_the_peak_counts_freed_memory_but_no_earlier_peak(device):
    size = 64 * 2**20
    torch.ones(3 * size, dtype=torch.uint8, device=device)
    peak = peak_bytes(lambda: torch.ones(size, dtype=torch.uint8, device=device).max(), torch.device(device))
    assert peak == pytest.approx(size, rel=0.2)


def test_targets_are_judged_at_the_reference_sizes_only(capsys):
    slow, fast = Figure("slow", "seconds", [2, 3, 9]), Figure("fast", "seconds", [1])
    targets = [Target("at most", 3), Target("at most", 2), Target("at least", 2), Target("exactly", 1), None]
    results = {"made up": Result("", [Ratio("slow / fast", slow, fast, target) for target in targets])}
    for budget, verdicts in [(256, [None] * 5), (512, [True, False, True, False, None])]:
        report = build_report(tiny_model(), Workload(budget, 1, 1, 1, 1), results)
        assert [ratio["met"] for ratio in report["measurements"]["made up"]["ratios"]] == verdicts
    print_report(report)
    assert capsys.readouterr().out.count("missed") == 2


def test_rivals_take_turns():
    calls = []
    rivals = {"a": lambda: calls.append("a"), "b": lambda: calls.append("b")}
    figures = interleaved(rivals, torch.device("cpu"), rounds=3, calls=2, warm_up=1)
    assert "".join(calls) == "ab" + "aabb" + "bbaa" + "aabb"
    assert [len(figure.samples) for figure in figures.values()] == [3, 3]


def test_a_twin_shares_the_weights_but_not_the_config():
    model = tiny_model()
    twin = twin_of(model)
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True))
    assert twin.config is not model.config


def test_a_models_folder_is_named_without_its_path(tmp_path):
    model = tiny_model()
    model.config.name_or_path = str(tmp_path)
    assert environment(model)["model"] == tmp_path.name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "speed"], "no measurement 'speed'"),
        (["--budget", "1000"], "evicts nothing from 1000 tokens"),
        (["--budget", "8", "--only", "policies"], "not above sinks"),
        (["--shrink", "0"], "--shrink must be at least 1"),
        (["--rounds", "5000"], "do not fit around position 4096"),
        (["--output", "."], "Cannot write"),
    ],
)
def test_bad_options_are_refused_before_the_model_loads(options, message):
    with pytest.raises(KvpopError, match=message):
        main(["--model", "tiny:missing", *options])


def test_a_model_that_cannot_reach_the_positions_is_refused():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10_000.0}
    model, workload = (
        tiny_model(rope_parameters=rope, max_position_embeddings=2048),
        Workload(None, 1, 1, 1, 1),
    )
    check_model(model, select(["policies", "prefill-time"], workload), workload)
    with pytest.raises(KvpopError, match="'position' goes past"):
        check_model(model, select(["position"], workload), workload)
