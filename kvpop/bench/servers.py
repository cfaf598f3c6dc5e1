"""Running an HTTP server for the length of a measurement."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from kvpop.errors import KvpopError

_HOST = "127.0.0.1"
# A large model is compiled, and its graphs captured, before it answers.
_START_SECONDS = 1800
_STOP_SECONDS = 60


class RunningServer(NamedTuple):
    address: str
    process: subprocess.Popen[bytes]


@contextmanager
def running_server(module: str, arguments: Sequence[str], log: Path) -> Iterator[RunningServer]:
    """Run `python -m module serve arguments` on a free port of this machine, until the block ends."""
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", module, "serve", *arguments, "--port", str(port)]
    environment = {"VLLM_NO_USAGE_STATS": "1"} | dict(os.environ) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _is_healthy(port):
            if process.poll() is not None or time.monotonic() > deadline:
                ending = log.read_text(errors="replace")[-3000:]
                raise KvpopError(f"The server did not start. Its log ends:\n{ending}")
            time.sleep(0.5)
        yield RunningServer(f"http://{_HOST}:{port}", process)
    finally:
        process.terminate()
        process.wait(_STOP_SECONDS)


def _is_healthy(port: int) -> bool:
    connection = HTTPConnection(_HOST, port, timeout=5)
    with suppress(OSError):
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        finally:
            connection.close()
    return False
