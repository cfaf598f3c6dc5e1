"""Check the graders on the benchmarks' own solutions. Exits with 1 if a figure misses its target."""

import argparse
import sys
from collections.abc import Iterator

from kvpop.errors import KvpopError
from kvpop.eval.tasks import Case, Task, load_task
from kvpop.eval.tasks.benchmarks import BENCHMARKS
from kvpop.eval.tasks.entries import read_entries, text_field
from kvpop.hf.tiny import tiny_tokenizer

# The field with the reference solution, and the least share of them that must be accepted.
REFERENCES = {
    "math500": ("solution", 0.99),
    "gsm8k": ("answer", 0.99),
    "humaneval": ("canonical_solution", 1),
}
MOST_MISMATCHED = 0.02


def with_other_answers(cases: list[Case]) -> Iterator[Case]:
    """For each case, the next one whose answer is written differently."""
    for index, case in enumerate(cases):
        yield next((other for other in cases[index:] + cases[:index] if other.answer != case.answer), case)


def report(task: Task, label: str, cases: list[Case], solutions: list[str], expected: bool) -> float:
    """Print and return the share that is accepted."""
    verdicts = [task.grade(case, text, False) for case, text in zip(cases, solutions, strict=True)]
    share = sum(verdicts) / len(verdicts)
    print(f"{task.name}: {sum(verdicts)} of {len(verdicts)} ({share:.2%}) accepted {label}", flush=True)
    for case, verdict in zip(task.cases, verdicts, strict=True):
        if verdict != expected:
            print(f"  {'accepted' if verdict else 'rejected'}: {case.id}")
    return share


def check(name: str, source: str) -> bool:
    field, least = REFERENCES[name]
    task = load_task(name, tiny_tokenizer(), data=[source], allow_code=True)
    solutions = [text_field(entry.record, field) for entry in read_entries(source, BENCHMARKS[name].source)]
    own = report(task, "for their own problem", task.cases, solutions, True)
    others = list(with_other_answers(task.cases))
    mismatched = report(task, "for another problem", others, solutions, False)
    return own >= least and mismatched <= MOST_MISMATCHED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in REFERENCES:
        note = " Its solutions are run." if BENCHMARKS[name].runs_code else ""
        parser.add_argument(f"--{name}", metavar="PATH", help=f"A file or hf:NAME.{note}")
    sources = {name: source for name, source in vars(parser.parse_args()).items() if source}
    if not sources:
        parser.error("give at least one benchmark's file")
    try:
        passed = [check(name, source) for name, source in sources.items()]
    except KvpopError as error:
        parser.error(str(error))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
