import gzip

import pytest

from kvpop.data import Prompt, read_prompts, read_records, read_text
from kvpop.errors import KvpopError

LINE = '{"text": "café"}\n'


def test_records_ignore_bom_crlf_blank_lines_and_key_case(tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_bytes('\ufeff{"Text": "a\u2028b"}\r\n\r\n  \r\n{"text": "é"}'.encode())
    assert [(x.number, x.record) for x in read_records(path)] == [
        (1, {"text": "a\u2028b"}),
        (4, {"text": "é"}),
    ]


def test_text_ignores_bom_and_crlf(tmp_path):
    path = tmp_path / "book.txt"
    path.write_bytes("\ufeffone\r\n\r\ntwo é\r\n".encode())
    assert read_text(path) == "one\n\ntwo é\n"


@pytest.mark.parametrize("line", ['{"text": "cut', "[1, 2]", '{"text": "a", "Text": "b"}'])
def test_a_broken_line_is_named(tmp_path, line):
    path = tmp_path / "data.jsonl"
    path.write_text(LINE * 39 + line + "\n" + LINE, encoding="utf-8")
    with pytest.raises(KvpopError, match=r"data\.jsonl, line 40: "):
        list(read_records(path))


@pytest.mark.parametrize("read", [read_text, read_prompts])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (gzip.compress(LINE.encode(), mtime=0), "not UTF-8"),
        (LINE.encode("utf-16"), "UTF-16"),
        ('{"text": "a"}'.encode("utf-16-le"), "UTF-16"),
        (LINE.encode("cp1252"), "not UTF-8"),
    ],
)
def test_unreadable_files(tmp_path, read, content, cause):
    path = tmp_path / "input"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(KvpopError, match=f"input .*{cause}"):
        read(path)


def test_a_folder_is_not_a_file(tmp_path):
    with pytest.raises(KvpopError, match="Cannot read"):
        read_text(tmp_path)


def test_prompts(jsonl):
    turn = [{"role": "user", "content": "Hi"}]
    path = jsonl([{"prompt": "Hi"}, {"id": 0, "messages": turn}, {"text": "Once"}, {"prompt": turn}])
    assert read_prompts(path) == [
        Prompt("data.jsonl:1", turn, None),
        Prompt("0", turn, None),
        Prompt("data.jsonl:3", None, "Once"),
        Prompt("data.jsonl:4", turn, None),
    ]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"question": "Hi"}, "`prompt`.*question"),
        ({"prompt": " "}, "is empty"),
        ({"prompt": 3}, "must be a string"),
        ({"id": "a", "prompt": "Hi"}, "Line 1 has the id 'a'"),
    ],
)
def test_bad_prompts(jsonl, record, cause):
    with pytest.raises(KvpopError, match=f"line 2: .*{cause}"):
        read_prompts(jsonl([{"id": "a", "prompt": "Hi"}, record]))
