"""Our commands, generating through vLLM."""

import json
import math

import pytest
from serving.harness import SMALL, UNEVEN, needs_vllm
from support import untrained_export

from kvpop.cli.main import main
from kvpop.policy import Allocation

pytestmark = needs_vllm
VLLM = ["--engine", "vllm", "--engine_args", json.dumps(SMALL)]


def records(path, key, *fields):
    lines = map(json.loads, path.read_text().splitlines())
    return {key(record): [record[name] for name in fields] for record in lines if fields[0] in record}


def test_eval_gives_the_rows_that_transformers_gives(llama, tmp_path):
    (model, folder), rows = llama, []
    export = untrained_export(model, "mlstm", tmp_path / "scorers", Allocation.of(UNEVEN))
    options = [
        "--model",
        folder,
        "--policy",
        f"ours={export}",
        "--task",
        "passcode",
        "--data",
        "builtin:held-out",
    ]
    options += ["--length", "600", "--limit", "3", "--budget", "200"]
    for engine in ([], VLLM):
        output = tmp_path / str(len(engine))
        main(["eval", *options, "--output", str(output), *engine])
        fields = "text", "generated", "tokens", "peak_slots", "evicted"
        rows.append(records(output / "rows.jsonl", lambda row: (row["policy"], row["case"]), *fields))
    assert rows[0] == rows[1] and len(rows[0]) == 12


def test_traces_equal_those_of_transformers(llama, tmp_path):
    prompts, traces = tmp_path / "prompts.jsonl", []
    prompts.write_text("".join(json.dumps({"prompt": f"Count to {count}."}) + "\n" for count in range(5)))
    options = ["--model", llama[1], "--prompts", str(prompts), "--max_new_tokens", "30", "--temperature", "0"]
    for engine in ([], VLLM):
        output = tmp_path / f"{len(engine)}.jsonl"
        main(["traces", *options, "--output", str(output), *engine])
        traces.append(records(output, lambda record: record["id"], "messages", "truncated"))
    assert traces[0] == traces[1] and len(traces[0]) == 5


def test_a_model_that_overflows_is_refused(llama, tmp_path, capsys):
    model, folder = llama
    model.model.layers[0].mlp.down_proj.weight.data.fill_(math.inf)
    model.save_pretrained(folder)
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text(json.dumps({"prompt": "Count to 3."}))
    options = ["--model", folder, "--prompts", str(prompts), "--max_new_tokens", "5"]
    with pytest.raises(SystemExit, match="2"):
        main(["traces", *options, "--output", str(tmp_path / "traces.jsonl"), *VLLM])
    assert "overflows in float32" in capsys.readouterr().err


def test_serve_says_in_one_line_what_it_refuses(llama, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", llama[1], "--policy", "pretrained", "--host", "127.0.0.1", "--port", "0"])
    refusal = "kvpop serve: error: pretrained has scorers for ibm-granite/granite-4.0-350m, HuggingFaceTB"
    assert refusal in capsys.readouterr().err


def test_the_bench_counts_requests_in_flight(llama, tmp_path):
    main(
        [
            "bench",
            "--model",
            llama[1],
            "--only",
            "serving",
            "--shrink",
            "8",
            "--output",
            str(tmp_path / "bench"),
        ]
    )
    (path,) = (tmp_path / "bench").glob("*.json")
    figures = {
        each["name"]: each["median"]
        for each in json.loads(path.read_text())["measurements"]["serving"]["figures"]
    }
    assert figures["dense, in flight at full length"] == 1
    assert figures["kvpop, in flight at full length"] > 12
