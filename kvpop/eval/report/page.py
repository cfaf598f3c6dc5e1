"""The report as one HTML file that needs no other."""

import base64
import json
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import Any

import jinja2
from rich.filesize import decimal

from kvpop.eval.report import words
from kvpop.eval.report.lines import KL, Summary
from kvpop.eval.rows import Row

_SAMPLE_CASES = 2
_VALUES_SHOWN = 6


def render(template: str, **context: Any) -> str:
    """Fill in `template`, a path inside `kvpop.eval`. Whatever goes into it is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kvpop.eval", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(context)


def page(rows: list[Row], summary: Summary, image: bytes, command: str) -> str:
    identities = defaultdict(set)
    for row in rows:
        identities[row.policy].add(row.identity)
    return render(
        "report/page.html.jinja",
        summary=summary,
        command=command,
        image=base64.b64encode(image).decode(),
        models=sorted({row.model for row in rows}),
        identities=identities,
        settings={task: _distinct(r.settings for r in rows if r.task == task) for task in summary.tasks},
        versions=_distinct(row.versions for row in rows),
        samples={task: _samples([row for row in rows if row.task == task]) for task in summary.tasks},
        words=words,
        decimal=decimal,
        KL=KL,
    )


def _distinct(records: Iterable[dict[str, Any]]) -> dict[str, str]:
    """List each field with the values that it takes."""
    values = defaultdict(set)
    for record in records:
        for name, value in record.items():
            values[name].add(value if isinstance(value, str) else json.dumps(value, default=str))
    return {
        name: ", ".join(sorted(seen)) if len(seen) <= _VALUES_SHOWN else f"{len(seen)} values; see rows.csv"
        for name, seen in sorted(values.items())
    }


def _samples(rows: list[Row]) -> dict[str, list[Row]]:
    """Pick every policy's first reply to the first cases: the same cases for all, not the flattering ones."""
    cases: dict[str, dict[tuple[str, int | None], Row]] = defaultdict(dict)
    for row in rows:
        if row.text is not None:
            cases[row.case].setdefault((row.policy, row.budget), row)
    return {case: list(replies.values()) for case, replies in islice(cases.items(), _SAMPLE_CASES)}
