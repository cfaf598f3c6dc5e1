"""Probes: statements hidden in a long text, and a question about them at its end."""

from collections.abc import Sequence
from typing import Any

from kvpop.eval.tasks.probes.builder import Builder
from kvpop.eval.tasks.probes.codes import CODES
from kvpop.eval.tasks.probes.facts import FACTS
from kvpop.eval.tasks.probes.filler import read_filler
from kvpop.eval.tasks.probes.ruler import RULER
from kvpop.eval.tasks.task import Task

PROBES = CODES | FACTS | RULER
_CASES = 50


def load_probe(name: str, tokenizer: Any, data: Sequence[str], length: int, limit: int | None) -> Task:
    probe = PROBES[name]
    builder = Builder(name, probe, tokenizer, length)
    filler = read_filler(data, tokenizer, length)
    cases = [builder.case(number, filler) for number in range(limit or _CASES)]
    return Task(name, cases, probe.judge, probe.new_tokens, greedy=True, counts_truncation=False)
