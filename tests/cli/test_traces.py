import json
from pathlib import Path

import pytest

COMMAND = (
    "traces",
    "--model",
    "tiny:llama",
    "--prompts",
    "prompts.jsonl",
    "--samples",
    2,
    "--temperature",
    1,
)


@pytest.fixture(autouse=True)
def prompts(kvpop):
    Path("prompts.jsonl").write_text(
        '{"prompt": "Why?"}\n{"text": "Once upon a time"}\n{"prompt": "How so, then?"}\n'
    )


def test_a_stopped_run_goes_on_to_the_same_file_which_trains(kvpop):
    kvpop(*COMMAND, "--max_new_tokens", 60, "--output", "whole.jsonl")
    lines = Path("whole.jsonl").read_text().splitlines(keepends=True)
    assert len({json.dumps(json.loads(line) | {"id": 0}) for line in lines}) == 6
    Path("cut.jsonl").write_text("".join(lines[:2]) + lines[2][:70])
    assert (
        "4 of them new"
        in kvpop(*COMMAND, "--max_new_tokens", 60, "--output", "cut.jsonl", "--batch_size", 3).out
    )
    assert Path("cut.jsonl").read_text() == "".join(lines)
    assert (
        "val/kl"
        in kvpop("fit", "--config", "debug", "--data.train", "cut.jsonl", "--trainer.max_steps", 1).out
    )


def test_it_never_adds_to_a_file_that_was_made_otherwise(kvpop, refused):
    short = (*COMMAND, "--max_new_tokens", 2, "--output")
    kvpop(*short, "out.jsonl")
    assert "seed 0, not 1" in refused(*short, "out.jsonl", "--seed", 1)
    assert "overwrite the input" in refused(*short, "prompts.jsonl")
    Path("prompts.jsonl").write_text('{"prompt": "Why not?"}\n')
    assert "has changed" in refused(*short, "out.jsonl")
