"""The replies to a file of prompts, kept on disk as they are finished."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from kvpop.errors import KvpopError
from kvpop.files import atomic_path, exclusive
from kvpop.journal import Journal

FORMAT = "kvpop-partial-replies"
FORMAT_VERSION = 1
Reply = dict[str, Any]


def as_line(reply: Reply) -> str:
    return json.dumps(reply, ensure_ascii=False) + "\n"


def write_replies(
    output: Path, run_names: Sequence[str], replies_after: Callable[[int], Iterable[Reply]]
) -> None:
    """Gather them in `OUTPUT.partial`, from which the same run goes on. `output` is replaced only at the end."""
    journal = Journal(output.with_name(f"{output.name}.partial"), FORMAT, FORMAT_VERSION, like=[output])
    with exclusive(output):
        replies = list(journal.read())
        if any(reply.pop("run", None) not in run_names for reply in replies):
            raise KvpopError(
                f"{journal.path} has the replies of a stopped run with other prompts, model or settings. "
                "Run that again to finish it, or delete the file, or give another --output."
            )
        try:
            for reply in replies_after(len(replies)):
                journal.append([reply | {"run": run_names[0]}])
                replies.append(reply)
        except KeyboardInterrupt as stop:
            stop.add_note(
                f"{len(replies)} replies are in {journal.path}. The same command goes on from there."
            )
            raise
        with atomic_path(output, like=[journal.path]) as draft, draft.open("w", encoding="utf-8") as file:
            file.writelines(map(as_line, replies))
        journal.path.unlink(missing_ok=True)
