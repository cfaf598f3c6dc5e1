"""Which files of a folder hold data."""

import logging
import os
import re
from collections import deque
from pathlib import Path

from kvpop.data.layouts import has_layout
from kvpop.data.readers import kind_of
from kvpop.data.tables import READERS, NoRecordsError, read_records
from kvpop.errors import KvpopError, shown

_KINDS = (*READERS, ".txt", ".md", ".rst")
# These often describe the data instead of holding it.
_PERHAPS_METADATA = (".json", ".csv", ".tsv")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|copying|changelog|notice)(\..*)?", re.IGNORECASE)
_NAMED_IN_A_WARNING = 8


def data_files(folder: Path) -> list[Path]:
    """List the files of data under `folder`, relative to it and sorted. A warning names the others."""
    reasons = {path.relative_to(folder): _why_left_out(path) for path in sorted(_walk(folder))}
    left_out = [f"{file} ({reason})" for file, reason in reasons.items() if reason]
    notice = _left_out_notice(folder, left_out)
    if len(left_out) == len(reasons):
        raise KvpopError(
            f"The folder {folder} has no {', '.join(_KINDS)} file of data. Add one. {notice}".strip()
        )
    if left_out:
        logging.getLogger("kvpop").warning(shown(f"{notice} To read such a file, name it."))
    return [file for file, reason in reasons.items() if not reason]


def _walk(root: Path) -> list[Path]:
    """List the files that are not hidden, and any folder that cannot be listed. Each folder is entered once."""
    found = []
    entered = set(root.resolve().parents)
    waiting = deque([root])
    while waiting:
        folder = waiting.popleft()
        if folder.resolve() in entered:
            continue
        entered.add(folder.resolve())
        if not os.access(folder, os.R_OK | os.X_OK):
            found.append(folder)
            continue
        for path in sorted(folder.glob("[!.]*")):
            if not path.is_dir():
                found.append(path)
            elif not path.is_symlink():
                waiting.appendleft(path)
            elif not folder.resolve().is_relative_to(path.resolve()):
                # Links come last, so that a folder with several names is read under its own.
                waiting.append(path)
    return found


def _left_out_notice(folder: Path, left_out: list[str]) -> str:
    if not left_out:
        return ""
    listed = ", ".join(left_out[:_NAMED_IN_A_WARNING])
    if len(left_out) > _NAMED_IN_A_WARNING:
        listed += f" and {len(left_out) - _NAMED_IN_A_WARNING} more"
    return f"Left out of {folder}: {listed}."


def _why_left_out(path: Path) -> str:
    """Return "" for a file of data. One that cannot be read may hold data, so its error stops the load."""
    if path.is_dir():
        return "no permission"
    if _ABOUT_THE_DATA.fullmatch(path.name):
        return "about the data"
    if kind_of(path) not in _KINDS:
        return "unknown kind"
    if kind_of(path) not in _PERHAPS_METADATA:
        return ""
    try:
        fields = next(read_records(path)).record
    except NoRecordsError:
        return "no records"
    return "" if has_layout(dict.fromkeys(fields, "")) else "no `text` or `messages`"
