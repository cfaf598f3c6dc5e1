import json

import pytest

from kvpop.hf.tiny import tiny_tokenizer


@pytest.fixture(autouse=True)
def datasets_cache(tmp_path, monkeypatch):
    folder = tmp_path / ".cache"
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder)
    return folder


@pytest.fixture
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def jsonl(tmp_path):
    """Writes records to a JSON Lines file and returns its path."""

    def write(records, name="data.jsonl"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
        return str(path)

    return write
