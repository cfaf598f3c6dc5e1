"""The process that runs one generated program. It is run by path and imports nothing of kvpop."""

import json
import math
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

_FILE_BYTES = 64 * 2**20


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    limits = {
        resource.RLIMIT_AS: job["memory"],
        resource.RLIMIT_FSIZE: _FILE_BYTES,
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: math.ceil(job["seconds"]) + 1,  # for the processes that the program starts
    }
    for kind, limit in limits.items():
        with suppress(ValueError):  # a lower limit is in force, or the system has none
            resource.setrlimit(kind, (limit, limit))
    # Without handlers both signals end this process, even if kvpop was killed and no longer watches it.
    signal.setitimer(signal.ITIMER_PROF, job["seconds"])
    signal.setitimer(signal.ITIMER_REAL, job["wall_seconds"])
    # Contest solutions recurse deeply and print long numbers.
    sys.setrecursionlimit(100_000)
    sys.set_int_max_str_digits(0)
    del sys.argv[1:]

    # Code that is called must not run its own `if __name__ == "__main__"` block.
    module = ModuleType("solution" if job["expression"] else "__main__")
    sys.modules[module.__name__] = module
    # Compiled apart, so that each may begin with `from __future__`.
    for source in job["sources"]:
        exec(source, vars(module))
    if job["expression"]:
        value = eval(job["expression"], vars(module))
        (folder / "value.json").write_text(json.dumps(value))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
