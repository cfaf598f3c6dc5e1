"""Split tau-bench's conversations three ways, without their shared system message and their empty turns.

Usage: python eval/split_chats.py CHATS.jsonl FOLDER
"""

import json
import sys
from pathlib import Path

PARTS = {"train": slice(14), "dev": slice(14, 20), "test": slice(20, None)}


def main(source: Path, folder: Path) -> None:
    chats = [json.loads(line) for line in source.read_text(encoding="utf-8").splitlines()]
    for chat in chats:
        spoken = (turn for turn in chat["messages"] if turn["role"] != "system" and turn["content"].strip())
        chat["messages"] = [{"role": turn["role"], "content": turn["content"]} for turn in spoken]
    for name, part in PARTS.items():
        lines = (json.dumps(chat) + "\n" for chat in chats[part])
        (folder / f"chats-{name}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
