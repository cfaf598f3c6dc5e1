"""Text that every Python installation has, for training without a download."""

import ast
import sysconfig
from collections.abc import Callable
from pathlib import Path

from kvpop.data.readers import read_text

# Pure Python, about 10 to 60 kB each, and in the standard library from 3.11 to 3.14.
_MODULES = (
    "asyncio/events asyncio/locks asyncio/streams asyncio/tasks base64 bdb bz2 calendar "
    "cmd code codecs concurrent/futures/_base concurrent/futures/process configparser contextlib copy csv "
    "dataclasses dis email/feedparser email/message filecmp fileinput fractions ftplib functools gettext "
    "gzip heapq html/parser http/client http/cookies imaplib json/decoder json/encoder logging/config lzma "
    "mimetypes modulefinder multiprocessing/pool pkgutil plistlib poplib pprint pstats queue random "
    "selectors shlex shutil smtplib socket socketserver tempfile textwrap threading timeit traceback "
    "urllib/parse uuid weakref"
)

# In neither of the other two, so that scorers trained on those can be judged on these.
_HELD_OUT = (
    "argparse difflib doctest enum fnmatch glob inspect ipaddress mailbox pdb sched statistics tarfile wave"
)
_HELD_OUT_CHARACTERS = 2500


def _library_text(module: str) -> str:
    return read_text(Path(sysconfig.get_path("stdlib")) / f"{module}.py")


def documentation_topics() -> dict[str, str]:
    """The topics behind `help()`, by name."""
    assignments = {
        ast.unparse(node.targets[0]): node.value
        for node in ast.parse(_library_text("pydoc_data/topics")).body
        if isinstance(node, ast.Assign)
    }
    return dict(sorted(ast.literal_eval(assignments["topics"]).items()))


def library_modules() -> dict[str, str]:
    """The source of a fixed choice of standard-library modules, by file name."""
    return {f"{module}.py": _library_text(module) for module in _MODULES.split()}


def held_out_modules() -> dict[str, str]:
    """The openings of other modules, short so that a few pieces of text cover many of them."""
    return {f"{module}.py": _library_text(module)[:_HELD_OUT_CHARACTERS] for module in _HELD_OUT.split()}


BUILTIN: dict[str, Callable[[], dict[str, str]]] = {
    "docs": documentation_topics,
    "code": library_modules,
    "held-out": held_out_modules,
}
