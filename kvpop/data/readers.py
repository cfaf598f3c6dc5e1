"""The one place where files become text. Each is read only as far as it is used."""

import bz2
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from kvpop.errors import KvpopError

PathLike = str | os.PathLike[str]
Record = dict[str, Any]
Rows = Iterator[tuple[str, int, Any]]
"""What a file holds: the word for a place in it, such as "line", its number, and the value there."""

BLOCK = 2**16
"""Characters that are read, and tokenized, at once."""
_NOT_UTF8 = (
    "{path} is not UTF-8 text: it has NUL or invalid bytes (UTF-16, a Windows code page, or an archive?). "
    'Save it as UTF-8, which in Excel is "CSV UTF-8".'
)


def _open_zstd(path: str, _: str) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, "zstd")


_OPENERS: dict[str, Callable[[str, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def kind_of(path: PathLike) -> str:
    """Return the extension that says what a file holds: `.jsonl` for `a.JSONL.gz`."""
    name = Path(Path(path).name.lower())
    return Path(name.stem).suffix if name.suffix in _OPENERS else name.suffix


@contextmanager
def _opened(path: PathLike) -> Iterator[TextIO]:
    """Open a file as text: decompressed, without a BOM, and with `\\n` line ends. Failures become messages."""
    opener = _OPENERS.get(Path(path).suffix.lower(), open)
    with reading(path), io.TextIOWrapper(opener(os.fspath(path), "rb"), "utf-8-sig") as file:
        yield file


def read_blocks(path: PathLike) -> Iterator[str]:
    empty = True
    with _opened(path) as file:
        while block := file.read(BLOCK):
            empty = empty and not block.strip()
            yield _without_nul(block, path)
    if empty:
        raise KvpopError(f"{path} is empty. Give a file with text in it.")


def read_lines(path: PathLike) -> Iterator[str]:
    with _opened(path) as file:
        for line in file:
            yield _without_nul(line, path)


def blocks_for(characters: int) -> int:
    """Count the blocks that hold so many characters, with one to spare."""
    return characters // BLOCK + 2


def read_text(path: PathLike) -> str:
    return "".join(read_blocks(path))


def _without_nul(text: str, path: PathLike) -> str:
    """Return `text`, or refuse it if it has a NUL: but for those, UTF-16 without a BOM is valid UTF-8."""
    if "\0" in text:
        raise KvpopError(_NOT_UTF8.format(path=path))
    return text


def lower_keys(record: Record) -> Record:
    lowered = {str(key).strip().lower(): value for key, value in record.items()}
    if len(lowered) < len(record):
        raise KvpopError(f"Two of the keys {list(record)} differ only in case or spaces. Remove one.")
    return lowered


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Turn the ways in which reading a file fails into messages."""
    try:
        yield
    except FileNotFoundError as error:
        raise KvpopError(f"{path} does not exist. Check the path.") from error
    except OSError as error:
        raise KvpopError(f"Cannot read {path}: {error.strerror or error}. Give a readable file.") from error
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise KvpopError(f"{path} is cut short or damaged ({error}). Write or fetch it again.") from error
    except UnicodeDecodeError as error:
        raise KvpopError(_NOT_UTF8.format(path=path)) from error


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` in front of any complaint about a record."""
    try:
        yield
    except KvpopError as error:
        raise KvpopError(f"{place}: {error}") from error
    except RecursionError as error:
        raise KvpopError(f"{place}: The record is nested too deeply. Flatten or remove it.") from error
