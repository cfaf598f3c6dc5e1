import json
import sys
from statistics import median

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from kvpop import KvpopError, kernels
from kvpop.bench import floors
from kvpop.bench.attention import AttentionInputs, flex_mask
from kvpop.bench.memory import peak_bytes
from kvpop.bench.results import Figure, Ratio, RatioTarget, Result
from kvpop.bench.results_file import ResultsFile, environment
from kvpop.bench.rivals import SCORERS, attached, random_tokens
from kvpop.bench.suite import MEASUREMENTS, check_model, select
from kvpop.bench.tables import print_report
from kvpop.bench.timing import interleaved
from kvpop.bench.workload import Workload
from kvpop.cli.bench import main
from kvpop.hf.models import load_model
from kvpop.hf.tiny import tiny_model
from kvpop.hf.wrappers import twin_of

SMOKE = ["--model", "tiny:llama", "--shrink", "32", "--rounds", "2", "--steps", "1", "--repeats", "1"]


def smoke_run(folder, device, *options):
    main([*SMOKE, "--device", device, "--output", str(folder), *options])
    (path,) = folder.glob("*.json")
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    report = json.loads(path.read_text())
    for measurement in report["measurements"].values():
        medians = {figure["name"]: figure["median"] for figure in measurement["figures"]}
        assert list(medians.values()) == [median(figure["samples"]) for figure in measurement["figures"]]
        for ratio in measurement["ratios"]:
            above, below = medians[ratio["numerator"]], medians[ratio["denominator"]]
            assert ratio["value"] == (above / below if below else None)
            assert ratio["met"] is None
    return report


def test_a_smoke_run_reports_every_ratio_and_judges_none(tmp_path, device, capsys):
    names = [name for name in MEASUREMENTS if name not in ("prefill-memory", "kvpress", "serving", "agents")]
    report = smoke_run(tmp_path, device, "--only", *names)
    assert (report["format"], report["format_version"]) == ("kvpop-bench", 1)
    assert report["environment"]["device"] == device
    assert list(report["measurements"]) == names and report["errors"]["running top-k"] == 0
    policies, position = report["measurements"]["policies"], report["measurements"]["position"]
    assert {"kvpop", "torch", "transformers"} <= set(policies["versions"])
    assert [ratio["numerator"] for ratio in policies["ratios"]] == [
        "mlp",
        "mlstm",
        "scorers",
        "random",
        "dms",
    ]
    assert all(figure["floor"] > 0 for figure in policies["figures"])
    assert [ratio["value"] for ratio in position["ratios"] if ratio["name"].endswith("cache")] == [1, 1, 1]
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("random weights", "not judged", "floor"))


def test_a_run_out_of_time_keeps_what_it_and_earlier_runs_measured(tmp_path, capsys):
    smoke_run(tmp_path, "cpu", "--only", "target")
    report = smoke_run(tmp_path, "cpu", "--minutes", "1e-9", "--only", "lifetimes", "sparse")
    assert list(report["measurements"]) == ["target", "lifetimes"]
    assert "Not measured in this run: sparse." in capsys.readouterr().out
    next(tmp_path.glob("*.json")).write_text("{")
    with pytest.raises(KvpopError, match="is damaged"):
        smoke_run(tmp_path, "cpu")


@pytest.mark.parametrize("wrong", [0.01, torch.nan])
def test_nothing_is_timed_if_a_kernel_is_wrong(tmp_path, monkeypatch, wrong):
    right = kernels.future_attention
    monkeypatch.setattr(kernels, "future_attention", lambda *arguments: right(*arguments) + wrong)
    with pytest.raises(KvpopError, match=r"target in torch\.float32 is off its plain twin"):
        smoke_run(tmp_path, "cpu")
    assert not list(tmp_path.iterdir())


def test_prefill_memory_is_a_curve_for_each_rival(tmp_path, device, monkeypatch):
    monkeypatch.setattr("kvpop.bench.prefill.MEMORY_LENGTHS", [8000])
    figures = smoke_run(tmp_path, device, "--only", "prefill-memory")["measurements"]["prefill-memory"][
        "figures"
    ]
    assert [(figure["curve"], figure["tokens"]) for figure in figures] == [("mlp", 250), ("dense", 250)]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_gets_the_same_mask(device):
    query, keys, values, priorities = (
        tensor.float() for tensor in AttentionInputs.draw(160, torch.device(device))
    )
    ends = kernels.running_topk(priorities, 40, 8).ends
    theirs = flex_attention(query, keys, values, block_mask=flex_mask(ends, 4), enable_gqa=True)
    ours, _ = kernels.sparse_attention(query, keys, values, ends, 128**-0.5)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_floors_count_the_pairs_and_the_bytes_that_a_cache_really_has():
    model, workload = tiny_model(), Workload(None, 16, 1, 1, 1)
    assert floors.pairs(9, 4) == torch.ones(9, 9).tril().triu(-3).sum()
    with attached(model, SCORERS, workload) as cache:
        cache.prefill(random_tokens(model, 200))
    held = 2 * cache._session.sequences.engines[0].pool.view("keys").nbytes
    one, two = (floors.step_cost(model, batch, 200, cache._attachment.plan.budget) for batch in (1, 2))
    assert two.nbytes - one.nbytes == held


def test_a_named_shape_has_the_real_models_size():
    model = load_model("random:qwen3-4b", torch.bfloat16, "meta")
    assert sum(weight.numel() for weight in model.parameters()) == 4_022_468_096
    with pytest.raises(KvpopError, match="Choose from: random:qwen3-4b"):
        load_model("random:qwen3")


def test_the_peak_counts_freed_memory_but_no_earlier_peak(device):
    size = 64 * 2**20
    torch.ones(3 * size, dtype=torch.uint8, device=device)
    peak = peak_bytes(lambda: torch.ones(size, dtype=torch.uint8, device=device).max(), torch.device(device))
    assert peak == pytest.approx(size, rel=0.2)


def test_targets_are_judged_at_the_reference_sizes_and_on_their_device_only(tmp_path, capsys):
    slow, fast = Figure("slow", "seconds", [2, 3, 9]), Figure("fast", "seconds", [1])
    targets = [
        RatioTarget("at most", 3),
        RatioTarget("at most", 2),
        RatioTarget("at least", 2, "cpu"),
        RatioTarget("exactly", 1),
    ]
    result = Result(
        "", [Ratio.of(slow, fast, target) for target in (*targets, RatioTarget("at most", 1, "cuda"), None)]
    )
    for budget, verdicts in [(256, [None] * 6), (512, [True, False, True, False, None, None])]:
        report = ResultsFile(tmp_path, tiny_model(), Workload(budget, 1, 1, 1, 1))
        report.add("made up", result)
        assert [ratio["met"] for ratio in report.data["measurements"]["made up"]["ratios"]] == verdicts
    assert len(list(tmp_path.iterdir())) == 2
    print_report(report.data, ["made up"])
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
    assert all(
        ours.data_ptr() == theirs.data_ptr()
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True)
    )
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
        (["--minutes", "0"], "--minutes must be above 0"),
        (["--scorers", "random"], "must name an export"),
        (["--only", "kvpress"], "a Python that has kvpress"),
        (["--kvpress", sys.executable], "a Python that has kvpress"),
        (["--output", __file__], "Cannot write"),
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
