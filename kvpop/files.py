"""Stored files: written so that a crash never leaves half of one, and versioned."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kvpop.errors import KvpopError


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write a file or a folder to; it takes the place of `path` if the block succeeds."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
    try:
        draft = scratch / target.name
        yield draft
        (usual := scratch / f"{target.name}.mode").touch()
        for file in [draft, *draft.rglob("*")]:
            if file.is_file():
                # safetensors makes its files private, whatever the umask.
                shutil.copymode(usual, file)
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
        if draft.is_dir() and target.is_dir():
            # A rename cannot replace a folder that has files in it.
            target.rename(scratch / f"{target.name}.old")
        draft.replace(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def check_writable(path: Path, inputs: Iterable[str] = ()) -> None:
    """Refuse a file that could not be written, before the work that is to fill it."""
    if any(name and Path(name).resolve() == path.resolve() for name in inputs):
        raise KvpopError(f"The output would overwrite the input {path}. Name another file.")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise KvpopError(f"Cannot write the file {path}. Name a file in a folder that you may write to.")


def check_format(path: Path, header: object, name: str, newest: int) -> None:
    """Refuse a stored file unless its `header` names the format `name`, at a version that this release knows."""
    fields = header if isinstance(header, dict) else {}
    version = str(fields.get("format_version"))
    if fields.get("format") != name or not version.isdecimal():
        raise KvpopError(f"{path} is not a {name.replace('-', ' ')}. Check the path.")
    if int(version) > newest:
        raise KvpopError(
            f"{path} has format version {version}, and this kvpop reads up to version {newest}. Upgrade kvpop."
        )
