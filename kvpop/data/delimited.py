"""CSV and TSV. The row of field names says how a file is delimited, since Excel's choice depends on the country."""

import csv
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from kvpop.data.layouts import has_layout
from kvpop.data.readers import PathLike, Rows, kind_of, read_lines
from kvpop.errors import KvpopError

_DELIMITERS = ",;\t|"
# No line has a NUL, so this keeps a lone column's commas, which Excel leaves unquoted where it writes semicolons.
_NO_DELIMITER = "\0"
_LINES_ABOVE_HEADER = 16
_LONGEST_CELL = 2**31 - 1
_FIX = "Put the field names in the first row, and quote each cell that holds a delimiter or a quotation mark."


class _Header(NamedTuple):
    lines_above: int
    delimiter: str
    names: list[str]

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter, as in `id, text`. Otherwise a cell's spaces are its own."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:] if name)


def delimited_rows(path: PathLike) -> Rows:
    """Read CSV or TSV. Every cell is text, and an empty one is a missing field."""
    csv.field_size_limit(_LONGEST_CELL)
    header = _find_header(path)
    unquoted = header.delimiter == "\t" and _is_unquoted(path, header)
    cells = _cells(path, header, unquoted)
    rows = ((number, row) for number, row in enumerate(cells, header.lines_above + 1) if _filled(row))
    try:
        _, names = next(rows, (0, []))
        if len(_filled(names)) > len(set(_filled(names))):
            raise KvpopError(f"Two columns of {path} have one name. Rename one.")
        for number, row in rows:
            if len(row) != len(names):
                raise KvpopError(
                    f"{path}, row {number}: It has {len(row)} cell(s), and the header has {len(names)}. {_FIX}"
                )
            yield (
                "row",
                number,
                {name: cell or None for name, cell in zip(names, row, strict=True) if name.strip()},
            )
    except csv.Error as error:
        raise KvpopError(f"{path} is not valid CSV ({error}). {_FIX}") from error


def has_decimal_commas(path: PathLike) -> bool:
    """Tell whether a file is CSV with semicolons, which Excel writes where 1,5 is one and a half."""
    return kind_of(path) == ".csv" and _find_header(path).delimiter == ";"


def _find_header(path: PathLike) -> _Header:
    """Find the first line that can be a header. A title, or Excel's `sep=;`, is one cell that names no field."""
    alone = "\t" if kind_of(path) == ".tsv" else _NO_DELIMITER
    for number, line in enumerate(islice(read_lines(path), _LINES_ABOVE_HEADER + 1)):
        readings = (
            _Header(number, delimiter, next(csv.reader([line], delimiter=delimiter)))
            for delimiter in alone + _DELIMITERS
        )
        header = max(readings, key=lambda reading: len(reading.names))
        names = _filled(header.names)
        if len(names) > 1 or has_layout({name.lower(): "" for name in names}):
            return header
    return _Header(0, alone, [])


def _cells(path: PathLike, header: _Header, unquoted: bool) -> Iterator[list[str]]:
    return csv.reader(
        islice(read_lines(path), header.lines_above, None),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=header.is_spaced,
        strict=True,
    )


def _is_unquoted(path: PathLike, header: _Header) -> bool:
    """Tell whether a TSV file's quotation marks are text. Excel and pandas quote cells; most other writers do not."""
    try:
        return any(_joins_rows(row, len(header.names)) for row in _cells(path, header, unquoted=False))
    except csv.Error:
        return True


def _joins_rows(row: list[str], width: int) -> bool:
    """Tell whether `row` spans lines that each have all the cells. A tab that indents a line is no delimiter."""
    first, *others = "\t".join(row).split("\n")
    lines = [first, *(line.lstrip("\t") for line in others if line.strip())]
    return width > 1 and len(lines) > 1 and all(line.count("\t") == width - 1 for line in lines)


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]
