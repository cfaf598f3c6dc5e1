"""Running generated Python under limits. They contain accidents; this is no security sandbox."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

_WORKER = Path(__file__).with_name("execution_worker.py")
# Room for a busy machine. Only a program that sleeps or blocks meets the wall-clock limit.
_WALL_FACTOR = 5


@dataclass(frozen=True)
class Limits:
    seconds: float = 6
    """The CPU time that one run may take."""
    memory: int = 4 * 2**30

    def output(self, sources: Sequence[str], stdin: str) -> str | None:
        """Run a script and return what it prints, or None if it fails."""
        return self._run(sources, stdin, "", "stdout")

    def value(self, sources: Sequence[str], expression: str) -> str | None:
        """Run `sources` and return the JSON of `expression`, or None if the program fails or exits before."""
        return self._run(sources, "", expression, "value.json")

    def _run(self, sources: Sequence[str], stdin: str, expression: str, result: str) -> str | None:
        job = {
            "sources": list(sources),
            "expression": expression,
            "seconds": self.seconds,
            "wall_seconds": _WALL_FACTOR * self.seconds,
            "memory": self.memory,
        }
        with TemporaryDirectory(prefix="kvpop-code-", ignore_cleanup_errors=True) as name:
            folder = Path(name).absolute()
            (folder / "job.json").write_text(json.dumps(job))
            (folder / "stdin").write_text(stdin, encoding="utf-8")
            if _succeeds(folder, _WALL_FACTOR * self.seconds) and (folder / result).is_file():
                return (folder / result).read_text(encoding="utf-8", errors="replace")
        return None


def _succeeds(folder: Path, wall_seconds: float) -> bool:
    home = folder / "home"
    home.mkdir()
    # A fixed hash seed, so that code which depends on a set's order always gets the same verdict.
    environment = {"HOME": str(home), "TMPDIR": str(home), "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
    # Some interpreters find their own library only through this.
    if "LD_LIBRARY_PATH" in os.environ:
        environment["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
    # Files and not pipes: the size limit covers them, and a process left behind cannot hold them open on us.
    with (folder / "stdin").open("rb") as stdin, (folder / "stdout").open("wb") as stdout:
        process = subprocess.Popen(
            [sys.executable, "-P", "-s", "-X", "utf8", str(_WORKER), str(folder)],
            stdin=stdin,
            stdout=stdout,
            stderr=subprocess.DEVNULL,
            cwd=home,
            env=environment,
            start_new_session=True,
        )
    try:
        return process.wait(wall_seconds) == 0
    except subprocess.TimeoutExpired:
        return False
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
