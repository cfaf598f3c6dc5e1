"""Stored files: written by one run at a time, never left half-done, and versioned."""

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvpop.errors import KvpopError, WriteError

_DRAFT = ".kvpop-draft."
# The names in these stand for a device or an open stream, also when that leads to a regular file.
_STREAM_FOLDERS = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
# What is loaded from the folder of a model or of an export.
_LOADED_FILES = re.compile(
    r"(.*config|.*\.index|special_tokens_map|added_tokens)\.json|(.*model.*|scorers|backbone)\.safetensors"
    r"|(tokenizer|vocab|merges|chat_template)\.\w+"
)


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
def atomic_path(
    path: str | os.PathLike[str], *, like: Iterable[Path] = (), private: bool = False
) -> Iterator[Path]:
    """Yield a path to write a file to; it takes the place of `path` if the block succeeds.

    The file keeps the permissions of the one that it replaces. A new one is closed to whoever any of the files `like`
    it is closed to, and a `private` one to all but its owner.
    """
    with writing(path):
        _check_regular(Path(path))
        target = Path(path).resolve()
        with _scratch(target.parent, f".{target.name}.") as scratch:
            draft = scratch / target.name
            yield draft
            _finish(draft, target, like)
            if private:
                draft.chmod(0o600)
            draft.replace(target)


@contextmanager
def atomic_folder(path: Path, names: Collection[str], mark: str, kind: str) -> Iterator[Path]:
    """Yield a folder to write files to; they take the place of those in `path` if the block succeeds.

    `path` may hold only an earlier output of this `kind`: files with these `names`, of which `mark` is one.
    """
    with writing(path):
        target = path.resolve()
        earlier = _earlier_files(path, names, mark, kind)
        # A folder that exists stays, since a process may be in it, and it may be a mount or closed to others.
        stays = target.exists()
        with _scratch(target if stays else target.parent, _DRAFT) as scratch:
            draft = scratch / "draft"
            draft.mkdir()
            yield draft
            files = list(draft.iterdir())
            for file in files:
                _finish(file, target / file.name, like=earlier)
            if not stays:
                draft.rename(target)
                return
            # The mark goes last and comes first, so a kill leaves no mix of two outputs, and can be written over.
            for file in sorted(earlier, key=lambda file: file.name == mark):
                file.rename(scratch / file.name)
            for file in sorted(files, key=lambda file: file.name != mark):
                file.rename(target / file.name)


def check_replaceable(path: Path, names: Collection[str], mark: str, kind: str) -> None:
    """Refuse now what `atomic_folder` would refuse after the work."""
    _earlier_files(path, names, mark, kind)


def _earlier_files(folder: Path, names: Collection[str], mark: str, kind: str) -> list[Path]:
    refusal = KvpopError(f"{folder} holds something other than {kind}. Name a new or an empty folder.")
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise refusal
    files = [file for file in folder.iterdir() if not file.name.startswith(_DRAFT)]
    are_ours = all(file.name in names and file.is_file() for file in files)
    if files and not (are_ours and folder / mark in files):
        raise refusal
    return files


@contextmanager
def _scratch(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield a temporary folder that only its owner can enter."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as name:
        yield Path(name).absolute()


def _finish(draft: Path, target: Path, like: Iterable[Path]) -> None:
    """Flush `draft` to the disk, and give it the permissions that it will have as `target`."""
    with draft.open("rb+") as handle:
        os.fsync(handle.fileno())
    if target.exists():
        # Unlike `copymode`, this copies an access control list. It also copies the date.
        shutil.copystat(target, draft)
        os.utime(draft)
        _restrict(draft, target)
        return
    # safetensors makes its files private, whatever the umask. An empty file shows what that gives.
    usual = draft.with_name(f"{draft.name}.mode")
    usual.touch()
    shutil.copymode(usual, draft)
    usual.unlink()
    for other in filter(Path.is_file, like):
        _restrict(draft, other)


def _restrict(file: Path, like: Path) -> None:
    """Close `file` to all but its owner and those to whom `like` is open."""
    ours, theirs = file.stat(), like.stat()
    mode = stat.S_IMODE(ours.st_mode) & (theirs.st_mode | stat.S_IRWXU)
    if ours.st_gid != theirs.st_gid:
        try:
            os.chown(file, -1, theirs.st_gid)
        except OSError:
            # Our group gets only what everyone has.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    file.chmod(mode)


def check_writable(path: Path, inputs: Iterable[object] = (), loaded: Iterable[object] = ()) -> None:
    """Refuse a file that could not or must not be written, before the work that is to fill it.

    Args:
        path: The output.
        inputs: The data that the work reads. Any file in a folder counts, and what is no path is passed over.
        loaded: The names of the models and policies that it loads.
    """
    _check_regular(path)
    if path.exists() and (_is_data(path, inputs) or _is_loaded(path, loaded)):
        raise KvpopError(f"The output would overwrite the input {path}. Name another place for it.")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise KvpopError(f"Cannot write the file {path}. Name a file in a folder that you may write to.")


def _check_regular(path: Path) -> None:
    if path.is_dir():
        raise WriteError(f"Cannot write the file {path}, which is a folder. Name a file.")
    if (path.exists() and not path.is_file()) or path.absolute().parent in _STREAM_FOLDERS:
        raise WriteError(f"Cannot write the file {path}, which is a device or a pipe. Name a regular file.")


def _is_data(path: Path, inputs: Iterable[object]) -> bool:
    # By its own place and by where a link leads, since a folder of data may hold links.
    places = [path, *Path(os.path.abspath(path)).parents, *path.resolve().parents]  # noqa: PTH100
    return any(place.samefile(source) for source in _existing(inputs) for place in places)


def _is_loaded(path: Path, names: Iterable[object]) -> bool:
    whole = [os.fspath(name) for name in names if isinstance(name, str | os.PathLike)]
    # A policy's name may hold paths, as in LABEL=EXPORT+FILE.py:CLASS.
    parts = [part for name in whole for part in re.split("[=+:@,]", name)]
    for source in _existing([*whole, *parts]):
        files = [source]
        if source.is_dir():
            files = [file for file in source.iterdir() if _LOADED_FILES.fullmatch(file.name)]
        if any(file.exists() and file.samefile(path) for file in files):
            return True
    return False


def _existing(names: Iterable[object]) -> list[Path]:
    # Those of `os.path`, because the methods of `Path` raise for a text that is no path.
    paths = [os.path.expanduser(name) for name in names if isinstance(name, str | os.PathLike)]  # noqa: PTH111
    return [Path(path) for path in paths if os.path.exists(path)]  # noqa: PTH110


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
