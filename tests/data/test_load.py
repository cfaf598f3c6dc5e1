import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from tokenizers.processors import TemplateProcessing

from kvpop.data import load, load_corpus
from kvpop.errors import KvpopError

CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello there"}]}
PROMPT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def texts(corpus, tokenizer):
    return [tokenizer.decode(document.tokens) for document in corpus]


def test_a_conversation_is_cut_and_knows_its_prompt(jsonl, tokenizer):
    path = jsonl([{"id": "a", **CHAT}])
    prompt_length = len(tokenizer(PROMPT)["input_ids"])
    (document,) = load_corpus([path], tokenizer, length=prompt_length + 5)
    assert (document.id, document.prompt_length, document.tokens.dtype) == ("a#0", prompt_length, torch.long)
    assert tokenizer.decode(document.tokens) == PROMPT + "Hello"
    assert load_corpus([path], tokenizer, length=5)[0].prompt_length == 5


def test_conversations_without_a_reply_or_without_a_prompt(jsonl, tokenizer):
    path = jsonl([{"messages": [message]} for message in CHAT["messages"]])
    question, answer = load_corpus([path], tokenizer, length=99)
    assert (question.prompt_length, answer.prompt_length) == (len(question.tokens), 0)


def test_the_prompt_ends_where_the_reply_leaves_the_generation_prompt(jsonl, tokenizer):
    tokenizer.chat_template += "{% if add_generation_prompt %}<think>{% endif %}"
    (document,) = load_corpus([jsonl([CHAT])], tokenizer, length=99)
    assert tokenizer.decode(document.tokens[: document.prompt_length]) == PROMPT


def test_text_is_split_and_short_pieces_are_dropped(jsonl, tokenizer):
    corpus = load_corpus([jsonl([{"text": ""}, {"text": "abcdefghij"}])], tokenizer, length=4, min_length=3)
    assert texts(corpus, tokenizer) == ["abcd", "efgh"]
    assert [(d.id, d.prompt_length) for d in corpus] == [("data.jsonl:2#0", None), ("data.jsonl:2#1", None)]


def test_bos_starts_each_piece_of_text_and_is_not_doubled_in_chats(jsonl, tokenizer):
    bos = tokenizer.bos_token
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.bos_token_id)]
    )
    corpus = load_corpus([jsonl([{"text": "abcde"}, CHAT])], tokenizer, length=4)
    assert texts(corpus, tokenizer) == [bos + "abc", bos + "de", bos + "use"]


def test_a_folder_is_read_in_order_with_unique_ids(jsonl, tokenizer, tmp_path):
    jsonl([{"id": "x", "text": "bb"}, {"id": "x~2", "text": "cc"}], "all/b.JSONL")
    jsonl([{"id": "x", "text": "dd"}], "all/c/d.jsonl")
    jsonl([{"text": "hidden"}], "all/.trash/e.jsonl")
    (tmp_path / "all/a.TXT").write_text("aa")
    (tmp_path / "all/picture.png").write_bytes(b"\x89PNG")
    corpus = load_corpus([str(tmp_path / "all")], tokenizer, length=9)
    assert texts(corpus, tokenizer) == ["aa", "bb", "cc", "dd"]
    assert [document.id for document in corpus] == ["a.TXT#0", "x#0", "x~2#0", "x~3#0"]


def test_parquet_and_hub_rows_equal_json_lines(jsonl, tokenizer, tmp_path, monkeypatch):
    import datasets

    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in ({"a": 1}, {"b": "c"})]
    messages = [*CHAT["messages"], {"role": "assistant", "content": None, "tool_calls": calls}]
    records = [{"messages": messages, "text": None}, {"messages": None, "text": "plain"}]
    table = datasets.Dataset.from_list(records)
    table.to_parquet(tmp_path / "data.parquet")
    requests = []

    def load_dataset(name, config, split):
        requests.append((name, config, split))
        return table

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    sources = [jsonl(records), str(tmp_path / "data.parquet"), "hf:me/set", "hf:me/set:big@test[:10]"]
    assert len({load_corpus([source], tokenizer, length=999).fingerprint for source in sources}) == 1
    assert requests == [("me/set", None, "train"), ("me/set", "big", "test[:10]")]


def test_a_missing_hub_data_set(tokenizer, monkeypatch):
    def load_dataset(*args, **kwargs):
        raise FileNotFoundError("No such data set.")

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    with pytest.raises(KvpopError, match="Cannot load hf:me/set: No such data set"):
        load_corpus(["hf:me/set"], tokenizer, length=9)


@pytest.mark.parametrize("source", ["builtin:docs", "builtin:code"])
def test_builtin_sources(tokenizer, source):
    corpus = load_corpus([source], tokenizer, length=256, min_length=256, limit=20)
    assert corpus.lengths.tolist() == [256] * 20


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("owner/name", "does not exist.*hf:owner/name"),
        ("hf:name", "does not name a Hub data set"),
        ("builtin:doc", "builtin:docs, builtin:code"),
        ("empty", "has no .jsonl"),
        ("data.xlsx", "spreadsheet"),
        ("data.parquet", "not a whole Parquet file"),
        ("data.jsonl", r"data\.jsonl, line 2: .*`messages` or `text`.*body"),
    ],
)
def test_bad_sources(jsonl, tokenizer, tmp_path, monkeypatch, source, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("datasets.load_dataset")
    Path("empty").mkdir()
    for name in ("data.xlsx", "data.parquet", "data.jsonl"):
        jsonl([CHAT, {"body": "text"}], name)
    with pytest.raises(KvpopError, match=cause):
        load_corpus([source], tokenizer, length=9)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"length": 99, "min_length": 9}, "has 5 tokens, so nothing would be evicted.*lower the budget"),
        ({"length": 4, "min_length": 9}, "nothing would be evicted.*Raise the length"),
        ({"length": 1, "min_length": 1}, "2 or more"),
        ({"length": 9, "limit": 0}, "leaves no data"),
    ],
)
def test_settings_that_leave_nothing(jsonl, tokenizer, datasets_cache, settings, cause):
    with pytest.raises(KvpopError, match=cause):
        load_corpus([jsonl([{"text": "abcde"}, {"text": "abc"}])], tokenizer, **settings)
    assert not list(datasets_cache.rglob("*.arrow"))


def test_limit_stops_reading(jsonl, tokenizer):
    path = jsonl([{"text": "a"}, {"text": "bbccdd"}, {"broken": True}])
    assert texts(load_corpus([path], tokenizer, length=2, limit=2), tokenizer) == ["bb", "cc"]


def test_an_edit_that_keeps_size_and_date_is_seen(jsonl, tokenizer):
    path = Path(jsonl([{"text": "old"}]))
    before, stat = load_corpus([str(path)], tokenizer, length=9), path.stat()
    jsonl([{"text": "new"}])
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = load_corpus([str(path)], tokenizer, length=9)
    assert texts(before, tokenizer) + texts(after, tokenizer) == ["old", "new"]
    assert before.fingerprint != after.fingerprint


def test_another_vocabulary_or_template_is_seen(jsonl, tokenizer):
    path = jsonl([CHAT])
    fingerprints = {load_corpus([path], tokenizer, length=99).fingerprint}
    tokenizer.add_tokens(["Hello"])
    fingerprints.add(load_corpus([path], tokenizer, length=99).fingerprint)
    tokenizer.chat_template += "!"
    fingerprints.add(load_corpus([path], tokenizer, length=99).fingerprint)
    assert len(fingerprints) == 3


def test_tokens_do_not_depend_on_the_day(jsonl, tokenizer):
    tokenizer.chat_template = "{{ date_string if date_string is defined else strftime_now('%d %b %Y') }}"
    assert texts(load_corpus([jsonl([CHAT])], tokenizer, length=99), tokenizer) == ["01 Jan 2025"]


def test_simultaneous_loads_tokenize_once(jsonl, tokenizer, monkeypatch):
    path, writes, write_corpus = jsonl([CHAT] * 50), [], load.write_corpus
    monkeypatch.setattr(load, "write_corpus", lambda *args: writes.append(write_corpus(*args)))
    with ThreadPoolExecutor(4) as pool:
        corpora = list(pool.map(lambda _: load_corpus([path], tokenizer, length=99), range(4)))
    assert [len(corpus) for corpus in corpora] == [50] * 4
    assert len(writes) == 1


def test_loading_is_quiet_and_leaves_the_tokens_on_disk(jsonl, tokenizer, capfd, caplog):
    import pyarrow

    tokenizer.model_max_length = 8
    before = pyarrow.total_allocated_bytes()
    with warnings.catch_warnings(action="error"):
        corpus = load_corpus([jsonl([{"text": "a" * 50_000}])], tokenizer, length=1000)
        assert sum(len(document.tokens) for document in corpus) == 50_000
    assert pyarrow.total_allocated_bytes() - before < 50_000
    assert capfd.readouterr() == ("", "")
    assert not caplog.records


def test_an_unusable_cache_folder(jsonl, tokenizer, datasets_cache):
    datasets_cache.touch()
    with pytest.raises(KvpopError, match="HF_DATASETS_CACHE"):
        load_corpus([jsonl([CHAT])], tokenizer, length=9)
