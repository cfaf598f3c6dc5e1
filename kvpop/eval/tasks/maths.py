"""Mathematics problems, graded by math-verify under limits that no expression can escape."""

import json
import re
import subprocess
import sys
import weakref
from pathlib import Path
from subprocess import PIPE

from kvpop.data.readers import Record
from kvpop.errors import KvpopError
from kvpop.eval.tasks.boxes import boxes
from kvpop.eval.tasks.problem import Problem, text_field
from kvpop.eval.tasks.worded_numbers import without_words

_WORKER = Path(__file__).with_name("maths_worker.py")
_MEMORY = 4 * 2**30
_REQUEST = "Work step by step, and put your final answer inside \\boxed{}."
_BOLD = re.compile(r"(?<![\w)])\*\*([^*\n]+)\*\*")


def problem(record: Record) -> Problem:
    question = text_field(record, "problem", "question").strip()
    answer = text_field(record, "answer", "expected_answer")
    # GSM8K's field is a worked solution, whose last line is "#### 1,200".
    _, mark, number = answer.rpartition("####")
    if not number.strip():
        raise KvpopError("`answer` has nothing after ####. Put the final number there.")
    return Problem(f"{question}\n\n{_REQUEST}", (number.replace(",", "") if mark else answer).strip())


class MathsJudge:
    """Whether a reply's answer equals the right one. One that takes over `seconds` of CPU time does not."""

    def __init__(self, seconds: float = 10) -> None:
        self._seconds = seconds
        self._worker: subprocess.Popen[str] | None = None

    def __reduce__(self) -> tuple[type, tuple[float]]:
        # A copy in another process starts a worker of its own.
        return MathsJudge, (self._seconds,)

    def __call__(self, answer: str, reply: str) -> bool:
        if boxes(reply) is None:
            return False
        if self._worker is None or self._worker.poll() is not None:
            self._worker = self._start()
        # Held again only once it has answered, so that an interrupt cannot leave a verdict for the next reply.
        worker = self._worker
        self._worker = None
        assert worker.stdin and worker.stdout
        print(json.dumps([answer, without_words(answer, _plain(reply))]), file=worker.stdin, flush=True)
        verdict = worker.stdout.readline()
        if not verdict:
            _stop(worker)
            return False
        self._worker = worker
        return json.loads(verdict)

    def _start(self) -> subprocess.Popen[str]:
        command = [sys.executable, "-P", str(_WORKER), str(self._seconds), str(_MEMORY)]
        worker = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)
        weakref.finalize(self, _stop, worker)
        assert worker.stdout
        if not worker.stdout.readline():
            raise KvpopError(
                "math-verify does not work here; see the error above. Run pip install -U math-verify."
            )
        return worker


def _plain(reply: str) -> str:
    """math-verify takes the end of bold type for a power, and an echo of our request for a second answer."""
    return _BOLD.sub(r"\1", reply).replace(r"\boxed{}", "")


def _stop(worker: subprocess.Popen[str]) -> None:
    with worker:
        worker.kill()
