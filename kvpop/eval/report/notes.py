"""What a reader must know before trusting a table: above all, where its policies were not treated alike."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, median_low

from rich.filesize import decimal

from kvpop.eval.report.lines import KL, Line
from kvpop.eval.report.words import count, listing
from kvpop.eval.rows import LOOKUP, Row
from kvpop.eval.statistics import CLEAR_HELP, LEVEL
from kvpop.policy import EVEN

BYTES_TOLERANCE = 1.1
# With fewer, even a clean sweep has p = 2 / 2**n above the level.
_FEWEST_CASES = 6

_Groups = Sequence[tuple[Line, list[Row]]]


def notes(groups: _Groups, against: Sequence[str]) -> list[str]:
    tables: dict[tuple[str, int], list[tuple[Line, list[Row]]]] = defaultdict(list)
    for line, rows in groups:
        if line.budget is not None:
            tables[line.task, line.budget].append((line, rows))
    places = defaultdict(list)
    for (task, budget), table in tables.items():
        dense = [(line, rows) for line, rows in groups if line.task == task and line.budget is None]
        for note in _table_notes(table, dense, against):
            places[note].append((task, budget))
    found = [_scope(where, list(tables)) + note for note, where in places.items()]
    if any(line.seeds > 1 for line, _ in groups):
        found.append(
            "Intervals and verdicts are over cases. Weigh a gap against the spread of the seeds as well."
        )
    if any(line.against for line, _ in groups):
        found.append(
            "Better or worse means a gap on the same cases that chance is unlikely to give: its 95% interval "
            f"excludes 0, and a sign test has p < {LEVEL}. Verdicts are not corrected for multiple comparisons."
        )
    return found


def _scope(where: list[tuple[str, int]], tables: list[tuple[str, int]]) -> str:
    """Say which tables a note is about, in the fewest words."""
    if where == tables:
        return ""
    tasks = list(dict.fromkeys(task for task, _ in where))
    budgets = list(dict.fromkeys(budget for _, budget in where))
    if where == [table for table in tables if table[0] in tasks]:
        return f"On {listing(tasks)}: "
    if where == [table for table in tables if table[1] in budgets]:
        return f"At budget {listing([str(budget) for budget in budgets])}: "
    return f"On {listing([f'{task} at budget {budget}' for task, budget in where])}: "


def _table_notes(table: _Groups, dense: _Groups, against: Sequence[str]) -> Iterator[str]:
    lines = [line for line, _ in table]
    everyone = [*table, *dense]
    even = [line for line in lines if line.allocation == EVEN]
    yield from _contrast("Slots", {line.policy: f"up to {line.peak_slots} slots" for line in even}, "hold")
    for unit in sorted({line.allocation for line in lines} - {EVEN}):
        names = [line.policy for line in lines if line.allocation == unit]
        yield f"{_clause(names, 'share', f'the budget out {unit}')}, so some heads keep more tokens than it says."
    yield from _bytes(lines)
    yield from _contrast("Protection", {line.policy: line.protection for line in lines}, "protect")
    yield from _contrast("Seeds", {line.policy: _seeds(line) for line in lines}, "use")
    models = {line.policy: listing(sorted({row.model for row in rows})) for line, rows in everyone}
    yield from _contrast("Model", models, "use")
    yield from _cases(everyone)
    if idle := [line.policy for line in lines if line.evicted < 0.5]:
        who = "Every policy" if len(idle) == len(lines) > 1 else listing(idle)
        yield f"{who} evicted nothing in most samples, so these scores say little about eviction."
    if unsolved := [
        line.policy for line, rows in table if line.task != KL and not any(row.score for row in rows)
    ]:
        who = "Every policy" if len(unsolved) == len(lines) > 1 else listing(unsolved)
        yield f"{who} solved no case. The interval then shows how good it could still be."
    if lines[0].task == LOOKUP and fmean(row.help for row in table[0][1]) < CLEAR_HELP:
        yield "These documents hardly help the dense model to answer, so a share of that help says little."
    for name in against:
        if all(line.policy != name for line, _ in everyone):
            yield f"There is no verdict against {name}, which did not run."
    if any(result.cases < _FEWEST_CASES for line in lines for result in line.against.values()):
        yield f"With fewer than {_FEWEST_CASES} paired cases, any gap could be chance. Run more cases."


def _contrast(topic: str, values: dict[str, str], verb: str) -> Iterator[str]:
    """Name the policies that depart from the most common value."""
    sharing = defaultdict(list)
    for policy, value in values.items():
        sharing[value].append(policy)
    if len(sharing) > 1:
        *rare, (value, names) = sorted(sharing.items(), key=lambda item: len(item[1]))
        clauses = [_clause(policies, verb, what) for what, policies in rare]
        usual = f"the others {verb} {value}" if len(names) > 2 else _clause(names, verb, value)
        differ = "differ" if topic.endswith("s") else "differs"
        yield f"{topic} {differ}: {'; '.join([*clauses, usual])}."


def _clause(policies: list[str], verb: str, value: str) -> str:
    return f"{listing(policies)} {verb}{'s' if len(policies) == 1 else ''} {value}"


def _seeds(line: Line) -> str:
    return f"seed{'s' if line.seeds > 1 else ''} {listing([str(seed) for seed in line.seed_means])}"


def _bytes(lines: list[Line]) -> Iterator[str]:
    sizes = [line.nbytes for line in lines]
    if max(sizes) <= BYTES_TOLERANCE * min(sizes):
        return
    # Any two sizes in this band around the median are within the tolerance of each other.
    middle = median_low(sizes)
    reach = BYTES_TOLERANCE**0.5
    usual = sorted(size for size in sizes if middle / reach <= size <= middle * reach)
    band = " to ".join(dict.fromkeys([decimal(usual[0]), decimal(usual[-1])]))
    shown = {line.policy: band if line.nbytes in usual else decimal(line.nbytes) for line in lines}
    yield from _contrast("Memory", shown, "take")


def _cases(groups: _Groups) -> Iterator[str]:
    cases = {line.policy: frozenset(row.case for row in rows) for line, rows in groups}
    if len(set(cases.values())) > 1:
        total = len(frozenset().union(*cases.values()))
        short = [f"{policy} ran {len(ran)}" for policy, ran in cases.items() if len(ran) < total]
        yield f"Cases differ: of {count(total, 'case')}, {listing(short)}. A verdict uses the cases that both ran."
