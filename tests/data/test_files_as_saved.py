"""Files and folders as Excel, `datasets` and people leave them."""

import json

import datasets
import pyarrow.feather
import pytest

from kvpop.data import load_corpus, read_records
from kvpop.data.folders import data_files
from kvpop.data.sources import named, open_source
from kvpop.errors import KvpopError

TIDES = [{"id": "a", "text": "High, then low; é"}, {"id": "b", "text": "    return x"}]
CALL = {"function": {"name": "tide", "arguments": {"day": 3, "port": None, "height": 0.1}}}
CHATS = {
    "keys": [
        {"messages": [{"role": "assistant", "content": None, "tool_calls": [CALL]}]},
        {"messages": [{"role": "user", "content": "Two\nlines"}]},
    ],
    "contents": [
        {"messages": [{"role": "user", "content": content}]}
        for content in ([{"type": "text", "text": "Café?"}], "Two\nlines", "4", '{"height": 3}', "[1, 2]")
    ],
}


def records(path, text):
    path.write_bytes(text.encode())
    return [each.record for each in read_records(path)]


@pytest.mark.parametrize("name", ["a.csv", "a.TSV"])
@pytest.mark.parametrize(
    "text",
    [
        '\ufeffID;Text\r\na;"High, then low; é"\r\n;\r\n\r\nb;    return x\r\n',
        "id\ttext\na\tHigh, then low; é\nb\t    return x\n",
        "id|text\na|High, then low; é\nb|    return x",
        'sep=;\r\nid;text\r\na;"High, then low; é"\r\nb;    return x\r\n',
        'Tides,,\n,,\nid,text,\na,"High, then low; é",\nb,    return x,\n',
        'id, text\na, "High, then low; é"\nb, "    return x"\n',
    ],
)
def test_a_table_is_delimited_as_its_header_is(tmp_path, name, text):
    assert records(tmp_path / name, text) == TIDES


def test_a_lone_column_keeps_its_commas(tmp_path):
    found = records(tmp_path / "a.csv", 'text\nHigh, low\n"Ebb;\nflood"\n')
    assert found == [{"text": "High, low"}, {"text": "Ebb;\nflood"}]


@pytest.mark.parametrize(
    "texts",
    [['"Call me', "Ishmael", 'he said"'], ['"Ahoy"', '"Ahoy," he said'], ["Ebb", '"Never closed', "Flood"]],
)
def test_unquoted_tsv_has_a_record_a_line(tmp_path, texts):
    lines = "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))
    assert [record["text"] for record in records(tmp_path / "a.tsv", f"id\ttext\n{lines}")] == texts


def test_quoted_tsv_may_hold_code_that_is_indented_with_tabs(tmp_path):
    found = records(tmp_path / "a.tsv", 'id\ttext\na\t"def f():\n\treturn 1"\n')
    assert found == [{"id": "a", "text": "def f():\n\treturn 1"}]


def test_json_objects_one_after_another_have_their_lines(tmp_path):
    (tmp_path / "a.json").write_text('{"a": 1}\n\n{\n"a": 2\n}\n{"a": 3}')
    found = [(each.number, each.record["a"]) for each in read_records(tmp_path / "a.json")]
    assert found == [(1, 1), (3, 2), (6, 3)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_odd_json(tmp_path, name):
    assert records(tmp_path / name, '{"n": ' + "1" * 5000 + "}") == [{"n": "1" * 5000}]
    with pytest.raises(KvpopError, match=r"line 2: .*nested too deeply"):
        records(tmp_path / name, '{}\n{"n": ' + "[" * 100_000 + "]" * 100_000 + "}")


def test_an_array_that_is_named_as_json_lines(tmp_path):
    assert records(tmp_path / "a.jsonl", "\n" + json.dumps(TIDES, indent=1)) == TIDES


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="This release of datasets writes no JSON columns.")
@pytest.mark.parametrize("differing", CHATS)
def test_json_columns_give_the_records_that_were_written(tmp_path, jsonl, differing):
    dataset = datasets.Dataset.from_json(jsonl(CHATS[differing]), cache_dir=str(tmp_path / "cache"))
    assert "Json" in str(dataset.features)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for source in (dataset, tmp_path / "a.parquet", tmp_path / "saved"):
        (opened,) = open_source(named(source))
        assert [entry.record for entry in opened.entries()] == CHATS[differing]


def test_a_dataset_keeps_its_selection_and_its_transform():
    dataset = datasets.Dataset.from_list(TIDES).select([1])
    shouting = dataset.with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    for rows, expected in ((dataset, TIDES[1]), (shouting, {"text": "    RETURN X"})):
        assert [entry.record for entry in open_source(named(rows))[0].entries()] == [expected]


def test_feather(tmp_path):
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(TIDES), tmp_path / "a.arrow")
    assert [each.record for each in read_records(tmp_path / "a.arrow")] == TIDES


def test_linked_folders_are_read_once(tmp_path):
    for file in ("[old]/v2/a.txt", "elsewhere/b.txt", "beside.txt"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("High.")
    links = {
        "[old]/latest": "[old]/v2",
        "[old]/more": "elsewhere",
        "[old]/up": ".",
        "elsewhere/back": "[old]",
        "elsewhere/self": "elsewhere",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert [file.as_posix() for file in data_files(tmp_path / "[old]")] == ["more/b.txt", "v2/a.txt"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("b.csv", "text\ncafé\n".encode("cp1252"), "not UTF-8"),
        ("b.csv", b"id,text\n1,\n2,Low.\n", "row 2: `text` has no value"),
        ("b.json", json.dumps(TIDES).encode()[:-1], "never closed"),
    ],
)
def test_a_broken_file_in_a_folder_is_not_left_out(tmp_path, jsonl, tokenizer, name, content, cause):
    jsonl(TIDES)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(KvpopError, match=cause):
        load_corpus([tmp_path], tokenizer, length=99)
