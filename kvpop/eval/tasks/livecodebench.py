"""LiveCodeBench: contest problems, tested through standard input or by calling a method."""

import json
import math
import re
from collections.abc import Callable
from textwrap import dedent
from typing import Any

from kvpop.data.readers import Record
from kvpop.data.records import first_field
from kvpop.errors import KvpopError
from kvpop.eval.tasks.entries import Problem, text_field
from kvpop.eval.tasks.execution import Limits
from kvpop.eval.tasks.extraction import code_blocks, last_defining
from kvpop.eval.tasks.packed_tests import TEST_FIELDS, unpack_tests

_SCRIPT = "Write a Python program that reads standard input and prints the answer. Put it in one code block."
_METHOD = "Complete this Python code. Reply with all of it in one code block."
# LeetCode supplies these names, so its starter code and its solutions import nothing.
_MODULES = "typing string re math operator bisect heapq itertools functools collections"
_PRELUDE = "\n".join(
    [
        *(f"from {module} import *" for module in _MODULES.split()),
        f"import sys, random, {', '.join(_MODULES.split())}",
        "from builtins import pow",
    ]
)
_TOLERANCE = 1e-6
_FRACTION = re.compile(r"-?\d+\.\d+")


def problem(record: Record) -> Problem:
    # The tests stay packed until they are run: unpacked, a release takes many gigabytes.
    answer = {name: record[first_field(record, (name,))] for name in TEST_FIELDS}
    tests = unpack_tests(answer)
    request = _SCRIPT
    answer["function"] = None
    if any(test.get("testtype") == "functional" for test in tests):
        answer["function"] = _function_name(record)
        request = f"{_METHOD}\n\n```python\n{text_field(record, 'starter_code').rstrip()}\n```"
        for test in tests:
            _call_of(test)
    return Problem(f"{text_field(record, 'question_content').strip()}\n\n{request}", answer)


def judge(limits: Limits, answer: dict[str, Any], reply: str) -> bool:
    blocks = code_blocks(reply)
    function = answer["function"]
    if function is None:
        return all(_prints(limits, dedent(blocks[-1]), test) for test in unpack_tests(answer))
    code = last_defining(blocks, function)
    return code is not None and all(_returns(limits, code, function, test) for test in unpack_tests(answer))


def _prints(limits: Limits, code: str, test: Record) -> bool:
    output = limits.output([_PRELUDE, code], test["input"])
    return output is not None and _same(_words(test["output"]), _words(output), _same_word)


def _returns(limits: Limits, code: str, function: str, test: Record) -> bool:
    arguments, expected = _call_of(test)
    callee = f"(Solution().{function} if 'Solution' in globals() else {function})"
    # As JSON, which is far quicker to read than a literal with a million items.
    call = f"{callee}(*__import__('json').loads({json.dumps(arguments)!r}))"
    value = limits.value([_PRELUDE, code], call)
    try:
        return value is not None and _same(expected, json.loads(value), _same_value)
    except (ValueError, RecursionError):  # a number too long or a list too deep to read back
        return False


def _words(output: str) -> list[list[str]]:
    return [line.split() for line in output.strip().splitlines()]


def _same(expected: Any, found: Any, same_item: Callable[[Any, Any], bool]) -> bool:
    if isinstance(expected, list) and isinstance(found, list):
        pairs = zip(expected, found, strict=False)
        return len(expected) == len(found) and all(_same(*pair, same_item) for pair in pairs)
    return expected == found or same_item(expected, found)


def _same_word(expected: str, found: str) -> bool:
    return _FRACTION.fullmatch(expected) is not None and _close(expected, found)


def _same_value(expected: Any, found: Any) -> bool:
    return isinstance(expected, float) and isinstance(found, int | float) and _close(expected, found)


def _close(expected: str | float, found: str | float) -> bool:
    """Compare two fractions within a tolerance. It would let a large whole number be off by one."""
    try:
        return math.isclose(float(expected), float(found), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    except (ValueError, OverflowError):
        return False


def _call_of(test: Record) -> tuple[list[Any], Any]:
    """Parse a functional test: its arguments, given one a line, and the expected value."""
    try:
        arguments = [json.loads(line) for line in test["input"].strip().split("\n")]
        return arguments, json.loads(test["output"])
    except ValueError as error:
        raise KvpopError(f"A functional test is not JSON ({error}). Give one JSON value a line.") from error


def _function_name(record: Record) -> str:
    metadata = record.get("metadata")
    try:
        fields = json.loads(metadata) if isinstance(metadata, str) else metadata or {}
        name = fields["func_name"]
    except (ValueError, LookupError, TypeError):
        name = None
    if not isinstance(name, str) or not name.isidentifier():
        raise KvpopError('Functional tests need the name of the method. Set `metadata` to {"func_name": …}.')
    return name
