import io
import json
import re
from pathlib import Path

import pytest

from kvpop.workflows import generate

BASE = ("generate", "--model", "tiny:llama", "--policy", "streaming", "--budget", 48, "--max_new_tokens", 10)


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that reaches the model."""
    seen, complete = [], generate.complete

    def spy(model, tokenizer, rows, *args, **options):
        seen.extend(tokenizer.decode(row) for row in rows)
        return complete(model, tokenizer, rows, *args, **options)

    monkeypatch.setattr(generate, "complete", spy)
    return seen


def test_it_ends_with_speed_and_bytes(kvpop):
    printed = kvpop(*BASE, "--prompt", "x" * 991, "--raw", "--dtype", "float32")
    assert printed.out.strip()
    assert re.search(r"10 tokens, [\d.]+ a second.*Cache: 26.9 kB; dense would hold 512.0 kB", printed.err)


@pytest.mark.parametrize(
    "text", ["null", "yes: no", "[1, 2]", "007", "{a", "${HOME} # x", "- a\n- b", "a/b.yaml"]
)
def test_a_prompt_stays_text(kvpop, prompts, text):
    kvpop(*BASE, "--raw", f"--prompt={text}")
    assert prompts == [text]


def test_a_file_as_windows_saves_it(kvpop, prompts):
    Path("a.txt").write_text("One\nTwo", encoding="utf-8-sig", newline="\r\n")
    kvpop(*BASE, "--file", "a.txt", "--prompt", "Why?")
    assert prompts == ["<|im_start|>user\nOne\nTwo\n\nWhy?<|im_end|>\n<|im_start|>assistant\n"]


def test_a_batch_gives_the_same_replies_at_any_batch_size(kvpop):
    records = [
        {"id": "a", "prompt": "Hi"},
        {"text": "x" * 99},
        {"messages": [{"role": "user", "content": "Yo"}]},
    ]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, records)))
    options = ("--batch", "in.jsonl", "--temperature", 1, "--dtype", "float32")
    printed = kvpop(*BASE, *options, "--batch_size", 1).out
    kvpop(*BASE, *options, "--output", "out.jsonl")
    assert Path("out.jsonl").read_text(encoding="utf-8") == printed
    assert [json.loads(line)["id"] for line in printed.split("\n")[:-1]] == ["a", "in.jsonl:2", "in.jsonl:3"]


def test_chat_keeps_one_history(kvpop, prompts, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("First\n\nSecond\n"))
    assert "20 tokens" in kvpop(*BASE, "--chat").err
    assert len(prompts) == 2 and prompts[1].startswith(prompts[0])
    assert prompts[1].endswith("<|im_end|>\n<|im_start|>user\nSecond<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "Give either --prompt"),
        (("--prompt", "a", "--policy", "nope"), "Unknown policy 'nope'"),
        (("--prompt", "a", "--budget", 20), "not above sinks"),
        (("--prompt", "a" * 40, "--policy", "random"), "does not fit"),
        (("--prompt", "a", "--device", "tpu"), "no device 'tpu'"),
        (("--prompt", "a", "--temperature", -1), "temperature"),
        (("--prompt", "a", "--model", "no/such"), "Cannot load the model 'no/such'"),
        (("--file", "absent.txt"), "absent.txt"),
        (("--prompt", "a", "--budget", "many"), "budget"),
    ],
)
def test_bad_input(refused, options, message):
    assert message in refused(*BASE, *options)


def test_memory_and_bits(kvpop):
    options = "--model tiny:llama --policy streaming --memory 50kB --bits 4 --max_new_tokens 3 --prompt Hello"
    assert re.search(r"Cache: (49.9|50.0) kB", kvpop("generate", *options.split()).err)
