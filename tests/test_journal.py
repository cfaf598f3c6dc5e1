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


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("last_is_ended", [True, False])
def test_a_file_that_an_editor_saved_loses_no_row(tmp_path, end, last_is_ended):
    journal = Journal(tmp_path / "rows", "kvpop-test", 1)
    assert list(journal.read()) == []
    journal.append([{"row": 1}, {"row": 2}])
    journal.path.write_bytes(end.join(journal.path.read_bytes().splitlines()) + end * last_is_ended)
    assert len(list(journal.read())) == 2
    journal.append([{"row": 3}])
    assert [record["row"] for record in journal.read()] == [1, 2, 3]
