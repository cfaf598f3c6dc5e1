"""Parquet and Arrow: the records that their rows were written from."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from kvpop.data.readers import PathLike, Record, Rows, kind_of, reading
from kvpop.errors import KvpopError

ROWS_AT_ONCE = 64
_FEATHER_MARK = b"ARROW1"


def columnar_rows(path: PathLike) -> Rows:
    import pyarrow

    try:
        with reading(path):
            for number, record in enumerate(records_of(_batches(path)), start=1):
                yield "row", number, record
    except pyarrow.ArrowException as error:
        kind = kind_of(path).removeprefix(".").capitalize()
        raise KvpopError(f"{path} is not a whole {kind} file ({error}). Write or fetch it again.") from error


def _batches(path: PathLike) -> Iterable[Any]:
    import pyarrow.parquet

    if kind_of(path) == ".parquet":
        return pyarrow.parquet.ParquetFile(path).iter_batches(ROWS_AT_ONCE)
    # `datasets` writes Arrow's format for streams; pandas and Polars write Feather.
    file = pyarrow.memory_map(str(path))
    is_feather = file.read_at(len(_FEATHER_MARK), 0) == _FEATHER_MARK
    reader = pyarrow.ipc.open_file(file) if is_feather else pyarrow.ipc.open_stream(file)
    return reader.read_all().to_batches(ROWS_AT_ONCE)


def records_of(batches: Iterable[Any]) -> Iterator[Record]:
    """Yield a record for each row of some Arrow tables or batches."""
    for batch in batches:
        for row in batch.to_pylist(maps_as_pydicts="lossy"):
            yield _record(row, batch.schema)


def _record(row: Record, fields: Iterable[Any]) -> Record:
    """Restore a record: Arrow fills each key that it lacks with null."""
    filled = (field for field in fields if row[field.name] is not None)
    return {field.name: _value(row[field.name], field.type, field.name) for field in filled}


def _value(stored: Any, kind: Any, name: str) -> Any:
    import pyarrow

    if stored is None:
        return None
    if isinstance(kind, pyarrow.JsonType):
        return _from_json(stored, name)
    if isinstance(kind, pyarrow.StructType):
        return _record(stored, kind)
    if isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
        return [_value(item, kind.value_type, name) for item in stored]
    return stored


def _from_json(stored: str, name: str) -> Any:
    """Decode a cell of a JSON column, which `datasets` makes where records differ in shape."""
    try:
        value = json.loads(stored)
    except (ValueError, RecursionError):
        return stored
    # It stores a text that is valid JSON, such as the reply "4", without quotes.
    is_parts = (
        isinstance(value, list) and value and all(isinstance(part, dict) and "type" in part for part in value)
    )
    return stored if name == "content" and not (isinstance(value, str) or is_parts) else value
