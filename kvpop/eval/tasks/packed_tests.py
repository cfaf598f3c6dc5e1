"""LiveCodeBench's tests: JSON, which most releases pickle, compress and encode in base64."""

import base64
import io
import json
import pickle
import zlib
from typing import Any, NoReturn

from kvpop.data.readers import Record, located
from kvpop.data.records import checked_text
from kvpop.errors import KvpopError

TEST_FIELDS = ("public_test_cases", "private_test_cases")


class _DataUnpickler(pickle.Unpickler):
    """Unpickles only data. A pickle can call only what it looks up by name, and a string needs no name."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"the pickle asks for {module}.{name}, which could run code")


def unpack_tests(record: Record) -> list[Record]:
    """Return the public tests and then the private ones, each with an `input` and an `output`."""
    tests = []
    for name in TEST_FIELDS:
        with located(f"`{name}`"):
            tests += _checked(_unpacked(record[name]))
    if not tests:
        raise KvpopError("The problem has no tests, so any program would pass. Add one or remove the record.")
    return tests


def _unpacked(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        if value.strip() and not value.lstrip().startswith("["):
            pickled = zlib.decompress(base64.b64decode(value))
            value = _DataUnpickler(io.BytesIO(pickled)).load()
        return json.loads(value or "[]")
    except (ValueError, TypeError, EOFError, zlib.error, pickle.UnpicklingError) as error:
        raise KvpopError(f"Cannot read the tests ({error}). Fetch the published file again.") from error


def _checked(tests: Any) -> list[Record]:
    if not isinstance(tests, list) or not all(isinstance(test, dict) for test in tests):
        raise KvpopError(f"Found {tests!r:.40}. Give a list of objects with `input` and `output`.")
    for test in tests:
        for name in ("input", "output"):
            checked_text(test.get(name), name)
    return tests
