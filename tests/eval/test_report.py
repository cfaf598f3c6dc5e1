import csv
import json
import math
import random
import re
from dataclasses import replace

import pytest

from kvpop import KvpopError
from kvpop.eval.report import print_summary, summarise, write_report
from kvpop.eval.report.markdown import markdown
from kvpop.eval.rows import Row

ROW = Row(
    task="kl",
    case="",
    policy="",
    budget=256,
    seed=0,
    sample=0,
    score=0.0,
    model="tiny:llama",
    identity="Policy()",
    sinks=4,
    window=32,
    protect_prompt=True,
    tokens=1024,
    peak_slots=256,
    nbytes=1_000_000,
    evicted=True,
    settings={"dtype": "float32"},
    versions={"torch": "9.8.7"},
)
DENSE = {
    "budget": None,
    "sinks": None,
    "window": None,
    "peak_slots": 1024,
    "nbytes": 4_000_000,
    "evicted": False,
}
RANDOM_BASELINE = [0.2, 0.4, 0.6, 0.2, 0.4, 0.6]
HALF = [score / 2 for score in RANDOM_BASELINE]
HOSTILE = "=<script>a|b $\\x$ [/red] :smile:"


def rows_of(policy, scores, **fields):
    return [replace(ROW, policy=policy, case=f"c{i}", score=float(x), **fields) for i, x in enumerate(scores)]


def line_of(summary, policy):
    (line,) = (line for line in summary.lines if line.policy == policy)
    return line


def test_a_line_averages_each_case_first():
    rows = [
        *rows_of("p", [1, 0], task="gsm8k", generated=10, truncated=False),
        *rows_of("p", [0], task="gsm8k", seed=1, generated=40, truncated=True, evicted=False, peak_slots=99),
        *rows_of("p", [1], task="gsm8k", seed=1, sample=1, generated=20, truncated=False, nbytes=1_000_001),
    ]
    line = line_of(summarise(rows), "p")
    assert (line.cases, line.seeds, line.samples) == (2, 2, 4)
    assert line.score.value == pytest.approx((2 / 3 + 0) / 2)
    assert line.seed_means == {0: 0.5, 1: 0.5}
    assert (line.generated, line.truncated, line.evicted, line.top1) == (20, 0.25, 0.75, None)
    assert (line.compression, line.peak_slots, line.nbytes) == (0.75, 256, 1_000_001)


def test_more_samples_of_the_same_cases_do_not_narrow_an_interval():
    once = rows_of("random", RANDOM_BASELINE) + rows_of("p", HALF)
    often = [replace(row, sample=sample) for row in once for sample in range(16)]
    few, many = line_of(summarise(once), "p"), line_of(summarise(often), "p")
    assert (few.score, few.against) == (many.score, many.against)


def test_the_order_of_rows_changes_nothing():
    draw = random.Random(0)
    rows = [
        row
        for policy in ("a", "random", "b")
        for seed in range(3)
        for row in rows_of(policy, [draw.random() for _ in range(9)], seed=seed)
    ]
    assert summarise(draw.sample(rows, len(rows))) == summarise(rows)


def test_policies_meet_their_references_at_the_same_budget():
    rows = (
        rows_of("dense", [0] * 6, **DENSE)
        + rows_of("random", RANDOM_BASELINE)
        + rows_of("z", HALF)
        + rows_of("a", RANDOM_BASELINE)
    )
    summary = summarise(rows + rows_of("small", HALF, budget=128), against=["random", "a"])
    assert summary.policies[:3] == ["dense", "random", "a"]
    verdicts = {x.policy: {name: each.verdict for name, each in x.against.items()} for x in summary.lines}
    assert verdicts == {
        "dense": {},
        "random": {"a": "not distinguishable"},
        "a": {"random": "not distinguishable"},
        "z": {"random": "better", "a": "better"},
        "small": {},
    }
    assert "At budget 128: There is no verdict against random, which did not run." in summary.notes


def test_a_fair_table_has_only_the_note_on_verdicts():
    rows = (
        rows_of("dense", [0] * 6, **DENSE)
        + rows_of("random", RANDOM_BASELINE)
        + rows_of("p", HALF, nbytes=1_090_000)
    )
    (note,) = summarise(rows).notes
    assert "not corrected for multiple comparisons" in note


@pytest.mark.parametrize(
    ("fields", "scores", "expected"),
    [
        ({"peak_slots": 310}, HALF, "p holds up to 310 slots"),
        ({"peak_slots": 192}, HALF, "random holds up to 256 slots"),
        ({"nbytes": 1_200_000}, HALF, "p takes 1.2 MB"),
        ({"protect_prompt": False}, HALF, "p protects 4 sinks, a window of 32 and no prompt"),
        ({"protect_prompt": 1}, HALF, "p protects 4 sinks, a window of 32 and the first 1 tokens"),
        ({"window": 8}, HALF, "p protects 4 sinks, a window of 8 and the prompt"),
        ({"seed": 7}, HALF, "p uses seed 7"),
        ({"model": "other"}, HALF, "p uses other"),
        ({"evicted": False}, HALF, "p evicted nothing in most samples"),
        ({}, [*HALF, 0.1], "of 7 cases, random ran 6"),
    ],
)
def test_a_note_says_what_differs(fields, scores, expected):
    note, _ = summarise(rows_of("random", RANDOM_BASELINE) + rows_of("p", scores, **fields)).notes
    assert expected in note


def test_notes_explain_few_cases_and_no_right_answer():
    notes = summarise(rows_of("random", [0] * 5, task="aime") + rows_of("p", [1] * 5, task="aime")).notes
    assert notes[0].startswith("random solved no case")
    assert notes[1].startswith("With fewer than 6 paired cases")


def test_the_spread_of_seeds_shows(capsys):
    summary = summarise(rows_of("p", RANDOM_BASELINE) + rows_of("p", HALF, seed=1), against=[])
    print_summary(summary)
    assert "seeds 0.200 to 0.400" in capsys.readouterr().out
    assert "(seeds 0.200 to 0.400) |" in markdown(summary, "kvpop ablate")
    assert "spread of the seeds" in summary.notes[0]


def test_no_rows():
    with pytest.raises(KvpopError, match="no results"):
        summarise([])


@pytest.mark.parametrize(
    ("scores", "fields", "expected"),
    [
        (HALF, {}, "p is better than random (0.50 times its KL)."),
        (HALF, {"nbytes": 2_000_000}, "p is better than random (0.50 times its KL), but takes more memory."),
        ([2 * score for score in RANDOM_BASELINE], {}, "no policy is better than random, and p is worse."),
        (RANDOM_BASELINE, {}, "6 cases cannot tell any policy from random."),
    ],
)
def test_a_report_opens_with_its_conclusion(scores, fields, expected, capsys):
    oracle = rows_of("oracle", [0.01] * 6, identity="Oracle")
    summary = summarise(rows_of("random", RANDOM_BASELINE) + rows_of("p", scores, **fields) + oracle)
    assert markdown(summary, "").splitlines()[0] == f"On kl at budget 256, {expected}"
    print_summary(summary)
    assert capsys.readouterr().out.strip().startswith("On kl at budget 256, ")


def test_the_terminal_shows_only_the_columns_that_apply(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    print_summary(
        summarise(rows_of("random", RANDOM_BASELINE, top1=0.8) + rows_of("[red]:smile:", HALF, top1=0.9))
    )
    printed = capsys.readouterr().out
    assert re.search(r"policy +KL \[95%\] +against random +same token +memory\n", printed)
    assert re.search(
        r"\[red\]:smile: +0.200 \[0.133, 0.267\] +better \(0.50 times its KL\) +90.0% +1.0 MB", printed
    )
    assert re.search("budget 256 +1.0 MB", printed)


def test_a_narrow_terminal_drops_figures_before_it_cuts_words(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    fields = {"task": "aime", "generated": 9, "truncated": True, "evicted": False, "peak_slots": 99}
    print_summary(
        summarise([r for name in ("random", "mlstm_with_delay") for r in rows_of(name, [0, 1], **fields)])
    )
    printed = capsys.readouterr().out
    assert {"mlstm_with_delay", "distinguishable"} <= set(printed.split())
    assert "A wider terminal also shows: slots, reply" in printed


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "rows.jsonl").write_text("kept")
    rows = [
        *rows_of("random", RANDOM_BASELINE),
        *rows_of(HOSTILE, HALF, peak_slots=310),
        *rows_of("dense", [1] * 6, task="passcode", text="=1+1", **DENSE),
        *rows_of("random", [0] * 6, task="passcode", text="<script>alert(1)</script>\r\né"),
        *rows_of("random", [0] * 6, task="passcode", budget=128),
    ]
    write_report(rows, summarise(rows), folder, "kvpop eval --policy '```<script>'")
    return folder


def test_a_report_leaves_other_files_alone(report):
    assert (report / "rows.jsonl").read_text() == "kept"
    assert len(list(report.iterdir())) == 7
    assert (report / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_json(report):
    stored = json.loads((report / "summary.json").read_text())
    assert (stored["format"], stored["format_version"]) == ("kvpop-summary", 1)
    line = stored["lines"][1]
    assert (line["policy"], line["against"]["random"]["ratio"]["value"]) == (HOSTILE, 0.5)


def test_csv_keeps_formulas_as_text_and_numbers_as_numbers(report):
    with (report / "rows.csv").open(newline="", encoding="utf-8") as file:
        texts = {row["text"] for row in csv.DictReader(file)}
    assert texts == {"", "'=1+1", "<script>alert(1)</script>\r\né"}
    with (report / "summary.csv").open(newline="", encoding="utf-8") as file:
        line = list(csv.DictReader(file))[1]
    assert (line["policy"], line["against_random_verdict"]) == (f"'{HOSTILE}", "better")
    assert float(line["against_random_difference"]) == pytest.approx(-0.2)


def test_markdown_is_one_table(report):
    text = (report / "table.md").read_text()
    table = [
        [cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1]] for row in re.findall(r"(?m)^\|.*", text)
    ]
    assert table[0][1:3] == ["kl, budget 256 (1.0 MB)", "passcode, budget 256 (1.0 MB)"]
    assert table[2:] == [
        ["dense", "", "100.0% [54.1, 100.0]", ""],
        ["random", "0.400 [0.267, 0.533]", "0.0% [0.0, 45.9]", "0.0% [0.0, 45.9]"],
        [r"=\<script\>a\|b \$\\x\$ \[/red\] :smile:", "0.200 [0.133, 0.267] **better**", "", ""],
    ]
    assert "holds up to 310 slots" in text
    assert text.endswith("````sh\nkvpop eval --policy '```<script>'\n````\n")


def test_the_page_needs_no_other_file_and_runs_nothing(report):
    page = (report / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    for expected in ("&lt;script&gt;alert(1)", "holds up to 310 slots", "float32", "9.8.7", "won 6, lost 0"):
        assert expected in page


@pytest.mark.parametrize(
    "rows",
    [
        rows_of("dense", [0], **DENSE),
        rows_of("random", RANDOM_BASELINE) + rows_of("p", [math.nan, math.inf]),
        [
            row
            for budget in (64, 128, 256)
            for name in ("random", "_p")
            for row in rows_of(name, RANDOM_BASELINE, budget=budget)
        ],
    ],
    ids=["only dense", "not finite", "curves"],
)
def test_other_shapes_of_results(rows, tmp_path):
    summary = summarise(rows)
    print_summary(summary)
    write_report(rows, summary, tmp_path / "new", "kvpop eval")
    stored = json.loads((tmp_path / "new/summary.json").read_text(), parse_constant=pytest.fail)
    assert len(stored["lines"]) == len(summary.lines)
