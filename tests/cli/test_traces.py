import json
from pathlib import Path

import pytest

from kvpop.data import load_corpus, read_prompts
from kvpop.hf.completion import Completion, encode
from kvpop.hf.tiny import tiny_tokenizer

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


def records_in(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.fixture
def write(kvpop, monkeypatch):
    """Runs `traces` with a model that writes `tokens`, and returns the records."""

    def run(tokenizer, tokens):
        def complete(model, tokenizer, prompts, *_):
            return [Completion(tokens, tokenizer.decode(tokens, skip_special_tokens=True), True)] * len(
                prompts
            )

        monkeypatch.setattr("kvpop.workflows.traces.complete", complete)
        monkeypatch.setattr("kvpop.workflows.traces.load_tokenizer", lambda _: tokenizer)
        kvpop(*COMMAND, "--samples", 1, "--output", "out.jsonl")
        return records_in("out.jsonl")

    return run


def test_a_trace_is_read_back_as_its_tokens_until_it_or_the_tokenizer_changes(write):
    tokenizer = tiny_tokenizer()
    # A special token, and half of a character.
    tokens = [*tokenizer("a<|im_start|>b").input_ids, tokenizer("é").input_ids[0]]
    records = write(tokenizer, tokens)
    pieces = load_corpus(["out.jsonl"], tokenizer, length=99)
    assert [piece.tokens.tolist() for piece in pieces] == [
        encode(tokenizer, prompt) + tokens for prompt in read_prompts("prompts.jsonl")
    ]
    records[0]["messages"][-1]["content"] = "Edited."
    Path("edited.jsonl").write_text(json.dumps(records[0]))
    assert "Edited." in tokenizer.decode(load_corpus(["edited.jsonl"], tokenizer, length=99)[0].tokens)
    tokenizer.add_tokens(["ab"])
    assert "\nab\ufffd" in tokenizer.decode(load_corpus(["out.jsonl"], tokenizer, length=99)[0].tokens)


def test_the_models_own_parser_makes_the_message(write):
    tokenizer = tiny_tokenizer()
    fields = {"thinking": {"open": "[", "close": "]", "content": "text"}, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    reply = write(tokenizer, tokenizer("[Hm.]Yes").input_ids)[0]["messages"][-1]
    assert reply == {"role": "assistant", "reasoning_content": "Hm.", "content": "Yes"}


def test_samples_differ_though_the_model_does_not_sample(kvpop, refused):
    command = (*COMMAND[:-2], "--samples", 3, "--max_new_tokens", 6, "--output", "out.jsonl")
    assert "would be the same" in refused(*command, "--temperature", 0)
    kvpop(*command)
    assert len({record["verbatim"]["digest"] for record in records_in("out.jsonl")}) == 9


@pytest.mark.parametrize("name", ["out.jsonl.gz", "out.parquet", "out.txt", "out"])
def test_a_name_that_could_not_be_read_back_is_refused(refused, name):
    assert "End its name in .jsonl" in refused(*COMMAND, "--output", name)
    assert not Path(name).exists()


def test_the_samples_of_an_evaluation_differ_too(kvpop, refused):
    Path("sums.jsonl").write_text('{"question": "2 + 2?", "answer": "4"}')
    command = ("eval", "--model", "tiny:llama", "--policy", "streaming", "--budget", 160, "--task", "gsm8k")
    command += ("--data", "sums.jsonl", "--max_new_tokens", 6, "--samples", 3, "--output", "out")
    assert "would be the same" in refused(*command, "--temperature", 0)
    kvpop(*command)
    dense = [row for row in records_in("out/rows.jsonl") if row["policy"] == "dense"]
    assert len({row["text"] for row in dense}) == 3
    assert {row["settings"]["temperature"] for row in dense} == {1.0}
