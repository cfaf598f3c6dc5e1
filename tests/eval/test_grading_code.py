import base64
import fcntl
import json
import os
import pickle
import sys
import time
import zlib
from pathlib import Path

import pytest

from kvpop.errors import KvpopError
from kvpop.eval.tasks import load_task
from kvpop.eval.tasks.execution import Limits
from kvpop.hf.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
ROOT = {
    "task_id": "T/0",
    "prompt": 'import math\n\n\ndef root(x):\n    """The whole part of the square root."""\n',
    "entry_point": "root",
    "test": "def check(candidate):\n    assert candidate(17) == 4\n",
}
RIGHT = "def root(x):\n    return math.isqrt(x)\n"


def fenced(code):
    return f"Here it is:\n```python\n{code}\n```\n"


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def contest(kind, public, private, **fields):
    public, private = (
        json.dumps([{"input": i, "output": o, "testtype": kind}]) for i, o in (public, private)
    )
    return {
        "question_content": "?",
        "public_test_cases": public,
        "private_test_cases": packed(private),
        **fields,
    }


@pytest.fixture
def passes(tmp_path):
    def grade(name, record, reply):
        (tmp_path / "task.jsonl").write_text(json.dumps(record))
        task = load_task(name, TOKENIZER, data=[str(tmp_path / "task.jsonl")], allow_code=True)
        json.dumps(task.cases[0].answer)
        return pickle.loads(pickle.dumps(task)).grade(task.cases[0], reply, False)

    return grade


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        (fenced(RIGHT), True),
        ("    return math.isqrt(x)\n", True),
        (fenced("def root(x): return 0") + fenced(RIGHT) + fenced("print(root(9))"), True),
        (fenced(f"from __future__ import annotations\n{RIGHT}if __name__ == '__main__': input()"), True),
        (fenced("def root(x): return x // 2"), False),
        ("I cannot.", False),
        (fenced("def root(x): raise SystemExit(0)"), False),
        (fenced("def root(x): pass\nimport os; os._exit(0)"), False),
    ],
)
def test_humaneval(passes, reply, right):
    assert passes("humaneval", ROOT, reply) is right


@pytest.mark.parametrize(
    ("code", "right"),
    [
        (
            "if __name__ == '__main__':\n    n = int(input())\n    print(n + 1, n / 3, ' ')\n    sys.exit(0)",
            True,
        ),
        ("n = int(open(0).read()); print(n + 1, n / 3)", True),
        ("print(2, 1 / 3)", False),
        ("n = int(input()); print(float(n), n / 3)", False),
        ("n = int(input()); print(n + 1 + (n > 1), n / 3)", False),
        ("n = int(input()); print(n + 1, n / 3); 1 / 0", False),
        ("sys.exit(0)", False),
    ],
)
def test_programs_that_read_standard_input(passes, code, right):
    record = contest("stdin", ("1\n", "2 0.3333333\n"), ("3000000000\n", "3000000001 1000000000.0\n"))
    assert passes("livecodebench", record, fenced(code)) is right


@pytest.mark.parametrize(
    ("body", "right"),
    [
        ("print('noise'); return tuple(accumulate(xs)), s", True),
        ("return [[1, 3], 'a']", False),
        ("return [list(accumulate(xs)), s.replace('1.0', '1.00')]", False),
        ("sys.exit(0)", False),
    ],
)
def test_methods(passes, body, right):
    starter = "class Solution:\n    def sums(self, xs: List[int], s: str) -> list:\n        "
    tests = ('[1, 2]\n"a"', '[[1, 3], "a"]'), ('[]\n"1.0"', '[[], "1.0"]')
    record = contest("functional", *tests, starter_code=starter, metadata='{"func_name": "sums"}')
    assert passes("livecodebench", record, fenced(starter + body)) is right
    with pytest.raises(KvpopError, match="func_name"):
        passes("livecodebench", {**record, "metadata": "{}"}, "")


def test_packed_tests_cannot_call_anything(passes, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    record = {**contest("stdin", ("", ""), ("", "")), "private_test_cases": packed(MakesAFolder())}
    with pytest.raises(KvpopError, match=r"asks for \w+\.mkdir"):
        passes("livecodebench", record, "")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("code", ["while True: pass", "9**9**9**9", "import time; time.sleep(60)"])
def test_endless_code_fails_in_time(code):
    start = time.monotonic()
    assert Limits(seconds=0.2).value([code], "1") is None
    assert time.monotonic() - start < 5


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
def test_memory_is_limited():
    limits = Limits(memory=2**28)
    assert limits.value([], "len(bytes(2**20))") == str(2**20)
    assert limits.value([], "len(bytes(2**29))") is None


def test_a_program_gets_a_clean_environment_and_a_folder_that_is_removed(monkeypatch):
    monkeypatch.setenv("KVPOP_TEST_TOKEN", "x")
    names, folder = json.loads(Limits().value(["import os"], "list(os.environ), os.getcwd()"))
    assert "KVPOP_TEST_TOKEN" not in names
    assert not Path(folder).exists()


def test_processes_that_a_program_leaves_are_killed(tmp_path):
    # The child inherits the lock, and holds it for as long as it lives.
    code = f"""
import fcntl, os, time
file = open({str(tmp_path / "lock")!r}, "w")
fcntl.flock(file, fcntl.LOCK_EX)
if not os.fork():
    time.sleep(20)
"""
    start = time.monotonic()
    assert Limits().value([code], "1") == "1"
    with (tmp_path / "lock").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
    assert time.monotonic() - start < 15
