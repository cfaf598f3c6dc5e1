import pytest

from kvpop.errors import KvpopError
from kvpop.journal import Journal


def test_a_second_writer_is_stopped_and_loses_no_row(tmp_path):
    first, second = (Journal(tmp_path / "rows", "kvpop-test", 1) for _ in range(2))
    assert list(first.read()) == list(second.read()) == []
    first.append([{"row": 1}])
    with pytest.raises(KvpopError, match="Another run"):
        second.append([{"row": 2}])
    first.append([{"row": 3}])
    assert list(second.read()) == [{"row": 1}, {"row": 3}]
