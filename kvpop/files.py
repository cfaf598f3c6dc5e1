"""Stored files: written by one run at a time, never left half-done, and versioned."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvpop.errors import KvpopError, WriteError


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn the ways in which writing `path` fails into one message."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact. "
            "Make room or choose another place, and run it again."
        ) from error


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Refuse other runs that would write `path`, until the block ends or this process dies."""
    from filelock import FileLock, Timeout

    target = path.resolve()
    lock = FileLock(target.with_name(f".{target.name}.lock"), timeout=0)
    with writing(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise KvpopError(
                f"Another run is writing {path}. Let it end, or give this one a place of its own."
            ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write a file or a folder to; it takes the place of `path` if the block succeeds."""
    target = Path(path).resolve()
    with writing(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
        try:
            yield scratch / target.name
            _put_in_place(scratch, target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _put_in_place(scratch: Path, target: Path) -> None:
    draft = scratch / target.name
    # An empty file shows the permissions that the umask gives.
    usual = scratch / f"{target.name}.mode"
    usual.touch()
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


def check_writable(path: Path, inputs: Iterable[str] = ()) -> None:
    """Refuse a file that could not be written, before the work that is to fill it."""
    if any(name and Path(name).resolve() == path.resolve() for name in inputs):
        raise KvpopError(f"The output would overwrite the input {path}. Name another file.")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    folder_is_writable = folder.is_dir() and os.access(folder, os.W_OK)
    if path.is_dir() or not folder_is_writable:
        raise KvpopError(f"Cannot write the file {path}. Name a file in a folder that you may write to.")


def check_format(path: Path, header: object, name: str, newest: int) -> None:
    """Refuse a stored file unless its `header` names the format `name`, at a version that this release knows."""
    fields = header if isinstance(header, dict) else {}
    version = str(fields.get("format_version"))
    if fields.get("format") != name or not version.isdecimal():
        raise KvpopError(f"{path} is not a {name.replace('-', ' ')}. Check the path.")
    if int(version) > newest:
        raise KvpopError(
            f"{path} has format version {version}, which is newer than the {newest} that this kvpop reads. "
            "Upgrade kvpop."
        )
