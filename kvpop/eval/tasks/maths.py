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
from kvpop.eval.tasks.entries import Problem, text_field
from kvpop.eval.tasks.extraction import boxes

_WORKER = Path(__file__).with_name("maths_worker.py")
_MEMORY = 4 * 2**30
_REQUEST = "Work step by step, and put your final answer inside \\boxed{}."
_BOLD = re.compile(r"(?<![\w)])\*\*([^*\n]+)\*\*")
_LONGEST_BOX = 200
_NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+|/\d+)?|-?\\[dt]?frac\{\d+\}\{\d+\}"
_WORDS = r"(?:[^\W\d_](?:[-/'](?=[^\W\d_]))?|[\s.,:!])*"
_WORDED = re.compile(
    rf"(?P<before>(?:{_WORDS}[\s:])?)(?P<number>(?:{_NUMBER})(?:\s*\\?%)?)(?P<after>(?:\s{_WORDS})?\.?)"
)
_STYLED = re.compile(r"\\(?:text[a-z]*|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_SPACE = re.compile(r"\\[ ,;:]|\\q?quad|~")
_CURRENCY = re.compile(r"\\?[$€£]")
# Fewer letters are more likely a product of variables.
_WORD = re.compile(r"(?:[^\W\d_][-/]?){3}")
# With one of these, the box does not say that its number is the answer.
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|not|minus|negative|plus|half|twice|hundred|thousand|[a-z]+illion|squared|cubed|root|sqrt|factorial"
    r"|pi|sin|cos|tan|log|exp|mod|abc|xyz)s?\b|\b(?:than|least|most|over|under|up to)\s+-?\d",
    re.IGNORECASE,
)


def problem(record: Record) -> Problem:
    question = text_field(record, "problem", "question").strip()
    answer = text_field(record, "answer", "expected_answer")
    # GSM8K's field is a worked solution, whose last line is "#### 1,200".
    _, mark, number = answer.rpartition("####")
    if not number.strip():
        raise KvpopError("`answer` has nothing after ####. Put the final number there.")
    if mark:
        answer = number.replace(",", "")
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
        if boxes(reply) is None:
            return False
        if self._worker is None or self._worker.poll() is not None:
            self._worker = self._start()
        # Held again only once it has answered, so that an interrupt cannot leave a verdict for the next reply.
        worker = self._worker
        self._worker = None
        assert worker.stdin and worker.stdout
        print(
            json.dumps([answer, without_words(answer, _without_markup(reply))]), file=worker.stdin, flush=True
        )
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


def without_words(answer: str, reply: str) -> str:
    """Leave only the number in boxes that give it with words, such as "7 DVDs".

    math-verify would read each letter as a variable. Unless `answer` is a number, they may be variables, and stay.
    """
    if not re.fullmatch(_NUMBER, answer):
        return reply
    for box in dict.fromkeys(boxes(reply) or []):
        working, equals, result = box.rpartition("=")
        if len(box) <= _LONGEST_BOX and (number := _number_in(result)):
            reply = reply.replace(f"{{{box}}}", f"{{{working}{equals}{number}}}")
    return reply


def _number_in(latex: str) -> str | None:
    text = _STYLED.sub(r" \1 ", latex.replace("{,}", ","))
    text = _CURRENCY.sub("", _SPACE.sub(" ", text)).strip()
    found = _WORDED.fullmatch(text)
    if not found or _CHANGES_THE_VALUE.search(text):
        return None
    return found["number"] if _WORD.search(f"{found['before']} {found['after']}") else None
