"""Data as people have it: each form gives the tokens of the plain one."""

import bz2
import gzip
import json
import lzma
import random

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from kvpop.data import load_corpus, read_prompts, read_records, tokens
from kvpop.errors import KvpopError

SYSTEM, ASKED, SAID = (
    {"role": role, "content": text}
    for role, text in (("system", "Be brief."), ("user", "Tide?"), ("assistant", "High."))
)
CALL = {"name": "tides", "arguments": '{"day": 3}'}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"function": CALL}]}
TEXTS = [{"id": "007", "text": 'One, "two"\nthree'}, {"id": "b", "text": "null"}]
LINES = "".join(json.dumps(record) + "\n" for record in TEXTS).encode()
CSV = b'ID,Text\r\n007,"One, ""two""\nthree"\r\n\r\nb,null\r\n'
FILES = {
    "a.jsonlines": LINES,
    "a.JL": LINES,
    "lines.json": LINES,
    "array.json": b"\xef\xbb\xbf" + json.dumps(TEXTS, indent=1).encode(),
    "a.json.gz": gzip.compress(json.dumps(TEXTS).encode()),
    "a.jsonl.bz2": bz2.compress(LINES),
    "a.csv": CSV,
    "a.csv.xz": lzma.compress(CSV),
    "a.tsv": b'id\ttext\n007\t"One, ""two""\nthree"\nb\tnull\n',
}


def sharegpt(*turns):
    return {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}


def decoded(source, tokenizer, **options):
    return {
        x.id: tokenizer.decode(x.tokens) for x in load_corpus([str(source)], tokenizer, length=999, **options)
    }


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        (sharegpt(("system", "Be brief."), ("human", "Tide?"), ("gpt", "High.")), [SYSTEM, ASKED, SAID]),
        (
            sharegpt(("human", "Tide?"), ("function_call", json.dumps(CALL)), ("observation", "4")),
            [ASKED, CALLING, {"role": "tool", "content": "4"}],
        ),
        (
            {"instruction": "Tide?", "input": "", "output": "High.", "system": "Be brief."},
            [SYSTEM, ASKED, SAID],
        ),
        (
            {"instruction": "A", "input": "B", "output": "High."},
            [{"role": "user", "content": "A\n\nB"}, SAID],
        ),
        ({"instruction": "Tide?", "output": "High.", "history": [["Tide?", "High."]]}, [ASKED, SAID] * 2),
        ({"prompt": "Tide?", "completion": "High."}, [ASKED, SAID]),
        ({"prompt": [ASKED], "completion": [SAID]}, [ASKED, SAID]),
        ({"system": "Be brief.", "messages": [SYSTEM, ASKED]}, [SYSTEM, ASKED]),
        (
            {"messages": [ASKED, {"role": "assistant", "content": None, "function_call": CALL}]},
            [ASKED, CALLING],
        ),
    ],
)
def test_a_layout_gives_the_plain_conversation(jsonl, tokenizer, record, messages):
    given, plain = load_corpus([jsonl([record, {"messages": messages}])], tokenizer, length=999)
    assert (given.tokens.tolist(), given.prompt_length) == (plain.tokens.tolist(), plain.prompt_length)


def test_a_prompt_keeps_its_system_and_tools_but_not_its_answer(jsonl):
    record = {
        "instruction": "Tide?",
        "output": "High.",
        "system": "Be brief.",
        "functions": [{"name": "tides"}],
    }
    (prompt,) = read_prompts(jsonl([record]))
    assert (prompt.messages, prompt.tools) == ([SYSTEM, ASKED], [{"name": "tides"}])


@pytest.mark.parametrize("field", [{"system": "Be brief."}, {"tools": [{"name": "tides"}]}])
def test_what_a_plain_text_has_no_place_for_is_refused(jsonl, tokenizer, field):
    with pytest.raises(KvpopError, match=f"line 1: .*`{next(iter(field))}`"):
        decoded(jsonl([{"text": "High."} | field]), tokenizer)


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_records_alone_and_in_a_folder(tmp_path, tokenizer, caplog, name):
    (folder := tmp_path / "data").mkdir()
    (folder / name).write_bytes(FILES[name])
    (folder / "README.md").write_text("About these texts.")
    (folder / "info.json").write_text('{"rows": 2}')
    expected = {f"{record['id']}#0": record["text"] for record in TEXTS}
    assert decoded(folder / name, tokenizer) == decoded(folder, tokenizer) == expected
    assert "README.md (about the data), info.json (no `text`" in caplog.text


def test_a_json_array_longer_than_a_block(tmp_path):
    records = [{"text": "é]" * size} for size in (9, 200_000, *range(900))]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=1))
    assert [each.record for each in read_records(tmp_path / "a.json")] == records


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: .*never closed"),
        ("a.json", b'[\n{"text": "a"},\n{"text": b}]', "line 3: Not valid JSON"),
        ("a.json", b'["a"]', "item 1: .*not an object"),
        ("a.jsonl.gz", gzip.compress(LINES, mtime=0)[:-12], "cut short"),
        ("a.csv", b"id,text\n1,a, b\n", "row 2: It has 3"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "not valid CSV"),
        ("a.csv", b"text,text\na,b\n", "one name"),
        ("a.csv", b"My export, March\ntext,id\na,1\n", "remove any title"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "CSV UTF-8"),
        ("a.data", LINES, "holds JSON records"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, tokenizer, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(KvpopError, match=cause):
        decoded(tmp_path / name, tokenizer)


def test_an_id_that_cannot_be_printed_is_escaped(jsonl, tokenizer):
    assert list(decoded(jsonl([{"id": "\ud83d\x1b[2J", "text": "ab"}]), tokenizer)) == ["\\ud83d\\x1b[2J#0"]


@pytest.mark.parametrize(
    "splitter", [pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace(prepend_scheme="first", split=False)]
)
@pytest.mark.parametrize(
    "words",
    [
        ["the", " tide", " ", "\n\n", "12345", "é", ", and", "潮", "<end>", "a" * 90],
        ["a" * 9],
        [*"ACGT", "潮" * 40],
    ],
)
def test_blocks_give_the_tokens_of_the_whole_text(splitter, words):
    """Without splitting, merges run across the ends of words."""
    draw = random.Random(0)
    text, backend = "".join(draw.choices(words, k=20_000)), Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(vocab_size=120, special_tokens=["<end>"], show_progress=False)
    backend.train_from_iterator([text[:100], text[100:200]] if len(words) == 1 else [text[:9000]], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    runs = list(tokens.tokenize_blocks(tokenizer, (text[at : at + 7001] for at in range(0, len(text), 7001))))
    assert len(runs) > 20
    assert [token for run in runs for token in run] == tokenizer(text, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize("limits", [{"limit": 4}, {"limit_each": 4}])
@pytest.mark.parametrize("phrase", ["The tide came in. ", "ACGT" * 3, "=" * 12])
def test_only_what_is_used_is_tokenized(tmp_path, tokenizer, monkeypatch, limits, phrase):
    (tmp_path / "long.txt").write_text(phrase * 200_000)
    read, tokenize = [], tokens.tokenize
    monkeypatch.setattr(tokens, "tokenize", lambda *args: (read.extend(args[1]), tokenize(*args))[1])
    assert len(decoded(tmp_path / "long.txt", tokenizer, **limits)) == 4
    assert 0 < sum(map(len, read)) < 100_000


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.jsonl", '{"id": "a", "prompt": null}'),
        ("a.json", '[{"prompt": null}]'),
        ("a.csv", "id,prompt\na,\n"),
    ],
)
def test_a_field_without_a_value_is_named(tmp_path, name, contents):
    (tmp_path / name).write_text(contents)
    with pytest.raises(KvpopError, match="`prompt` has no value"):
        read_prompts(tmp_path / name)
