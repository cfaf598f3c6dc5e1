"""Rows and summaries as CSV."""

import csv
import io
import json
from dataclasses import asdict
from typing import Any

from kvpop.eval.report.lines import Summary
from kvpop.eval.rows import Row

_FORMULA_STARTS = ("=", "+", "-", "@")


def rows_csv(rows: list[Row]) -> str:
    return _csv([asdict(row) for row in rows])


def summary_csv(summary: Summary) -> str:
    records = []
    for line in summary.lines:
        record = asdict(line)
        for name, comparison in record.pop("against").items():
            record.update({f"against_{name}_{field}": value for field, value in comparison.items()})
        records.append(_flatten_intervals(record))
    return _csv(records)


def _flatten_intervals(record: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in record.items():
        if isinstance(value, dict) and "low" in value:
            flat.update({name: value["value"], f"{name}_low": value["low"], f"{name}_high": value["high"]})
        else:
            flat[name] = value
    return flat


def _csv(records: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for record in records for name in record))
    sheet = io.StringIO()
    writer = csv.DictWriter(sheet, names)
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in record.items()} for record in records)
    return sheet.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)
    # A spreadsheet would run such text as a formula; after an apostrophe it stays text.
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value
