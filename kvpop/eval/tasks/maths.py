"""Mathematics problems, graded by math-verify under limits that no expression can escape."""

import json
import re
import subprocess
import sys
import weakref
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from subprocess import PIPE

from kvpop.data.readers import Record
from kvpop.errors import KvpopError
from kvpop.eval.tasks.entries import Problem, text_field
from kvpop.eval.tasks.extraction import box_spans
from kvpop.eval.tasks.maths_words import NUMBER, plain_answer, plain_box, plain_prose, value_of

_WORKER = Path(__file__).with_name("maths_worker.py")
_MEMORY = 4 * 2**30
_REQUEST = "Work step by step, and put your final answer inside \\boxed{}."
_BOLD = re.compile(r"(?<![\w)])\*\*([^*\n]+)\*\*")
# How Python and spreadsheets write a very small or large number. math-verify would read Euler's number in it.
_SCIENTIFIC = re.compile(r"-?\d(?:\.\d+)?[eE][-+]\d{2,3}")
# All that stands between the boxes of one answer, as in "\boxed{1} or $x = \boxed{2}$".
_JOINS = re.compile(r"(?:\\(?:boxed|fbox|text|q?quad)|\b(?:and|or)\b|\b[a-z](?:_\d)?\s*=|[\s,;$\\{}()\[\]])*")
_RETRACTS = re.compile(
    r"\b(?:wait|wrong|mistake|error|actually|no|not|instead|(?:in)?correct\w*)\b", re.IGNORECASE
)
_DECIMALS = 6
_SIGNIFICANT = 4


def problem(record: Record) -> Problem:
    question = text_field(record, "problem", "question").strip()
    answer = text_field(record, "answer", "expected_answer")
    # GSM8K's field is a worked solution, whose last line is "#### 1,200".
    _, mark, number = answer.rpartition("####")
    if not number.strip():
        raise KvpopError("`answer` has nothing after ####. Put the final number there.")
    if mark:
        answer = number.replace(",", "")
    if _SCIENTIFIC.fullmatch(answer.strip()):
        answer = format(Decimal(answer), "f")
    return Problem(f"{question}\n\n{_REQUEST}", answer.strip())


class MathsJudge:
    """Judges whether a reply's answer equals the right one. One that takes over `seconds` of CPU time does not."""

    def __init__(self, seconds: float = 10) -> None:
        self._seconds = seconds
        self._worker: subprocess.Popen[str] | None = None

    def __reduce__(self) -> tuple[type, tuple[float]]:
        # A copy in another process starts a worker of its own.
        return MathsJudge, (self._seconds,)

    def __call__(self, answer: str, reply: str) -> bool:
        answer = plain_answer(answer)
        return any(self._agree(answer, each) for each in _final_answers(_without_markup(reply), answer))

    def _agree(self, answer: str, reply: str) -> bool:
        if self._worker is None or self._worker.poll() is not None:
            self._worker = self._start()
        # Held again only once it has answered, so that an interrupt cannot leave a verdict for the next reply.
        worker = self._worker
        self._worker = None
        assert worker.stdin and worker.stdout
        print(json.dumps([answer, reply, _decimals(answer)]), file=worker.stdin, flush=True)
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


def _without_markup(reply: str) -> str:
    """Remove bold type, whose end math-verify takes for a power, and any echo of our request's empty box."""
    return _BOLD.sub(r"\1", reply).replace(r"\boxed{}", "")


def _stop(worker: subprocess.Popen[str]) -> None:
    with worker:
        worker.kill()


def _final_answers(reply: str, answer: str) -> list[str]:
    """Return the readings of what `reply` ends up giving, for math-verify.

    That is its last box, with those that are listed right before it. Unless it takes one back, all of its boxes
    together may also be the parts of one answer.
    """
    spans = box_spans(reply)
    if spans is None:
        return []
    if not spans:
        prose = plain_prose(reply)
        return [] if prose is None else [prose]
    # A box that closes later and starts earlier holds this one.
    spans = [span for index, span in enumerate(spans) if all(span < later for later in spans[index + 1 :])]
    gaps = [reply[end:start] for (_, end), (start, _) in pairwise(spans)]
    first = max((index + 1 for index, gap in enumerate(gaps) if not _JOINS.fullmatch(gap)), default=0)
    boxes = [plain_box(reply[start:end], answer) for start, end in spans]
    readings = [boxes[first:]]
    if first and not re.fullmatch(NUMBER, answer) and not any(map(_RETRACTS.search, gaps)):
        readings.append(boxes)
    return [", ".join(rf"\boxed{{{box}}}" for box in each) for each in readings if None not in each]


def _decimals(answer: str) -> int:
    """Return the places to which decimal fractions must agree. At math-verify's six, all small numbers are equal."""
    size = abs(value_of(answer)) if re.fullmatch(NUMBER, answer) else 0
    return max(_DECIMALS, len(str(int(1 / size))) - 1 + _SIGNIFICANT) if size else _DECIMALS
