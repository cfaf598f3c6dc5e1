"""Writes the text that `kvpop fit MODEL` makes for itself, so that other commands can train on it.

Usage: python eval/quoting_text.py --output FILE.jsonl
"""

import json
import sys
from pathlib import Path

from kvpop.cli.options import run
from kvpop.data.quoting import quoting_records
from kvpop.export.bundled import DEFAULT_MODEL
from kvpop.files import atomic_path
from kvpop.hf.models import load_tokenizer


def main(*, output: str, model: str = DEFAULT_MODEL, documents: int = 8, length: int = 2048) -> None:
    """Write a record on each line.

    Args:
        output: A JSON Lines file.
        model: Its tokenizer counts the tokens.
        documents: How many to write.
        length: The tokens in each.
    """
    records = quoting_records(load_tokenizer(model), documents, length)
    with atomic_path(Path(output)) as draft:
        draft.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


if __name__ == "__main__":
    run(main, "quoting_text", sys.argv[1:])
