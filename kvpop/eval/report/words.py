"""Figures as text, the same in the terminal, in Markdown and on the page."""

from collections.abc import Sequence

from rich.filesize import decimal

from kvpop.eval.report.lines import KL, Line
from kvpop.eval.rows import LOOKUP, RANDOM_BASELINE, Row
from kvpop.eval.statistics import Comparison, IntervalEstimate


def number(task: str, value: float, sign: str = "") -> str:
    """Format a KL to three digits, or an accuracy in percent without the symbol."""
    if task != KL:
        return f"{100 * value:{sign}.1f}"
    return f"{value:{sign}#.3g}" if value else "0"


def interval(task: str, estimate: IntervalEstimate, sign: str = "") -> str:
    if estimate.low is None or estimate.high is None or estimate.low == estimate.high:
        return ""
    return f"[{number(task, estimate.low, sign)}, {number(task, estimate.high, sign)}]"


def score(line: Line) -> str:
    unit = "" if line.task == KL else "%"
    return f"{number(line.task, line.score.value)}{unit} {interval(line.task, line.score)}".rstrip()


def seed_spread(line: Line) -> str:
    means = line.seed_means.values()
    low = number(line.task, min(means))
    high = number(line.task, max(means))
    return f"seeds {low} to {high}" if min(means) < max(means) else ""


def difference(task: str, comparison: Comparison) -> str:
    gap = comparison.difference
    return f"{number(task, gap.value, '+')} {interval(task, gap, '+')}".rstrip()


def effect(task: str, comparison: Comparison) -> str:
    """Give the size of a gap in few characters."""
    if comparison.ratio is not None:
        ratio = comparison.ratio.value
        digits = 2 if ratio < 1 else 3
        return f"{ratio:#.{digits}g} times its KL"
    gap = number(task, comparison.difference.value, "+")
    return gap if task == KL else f"{gap} points"


def figure(task: str) -> str:
    return {KL: "KL", LOOKUP: "kept"}.get(task, "accuracy")


def measure(task: str) -> str:
    if task == LOOKUP:
        return "share of the documents' help that is kept, higher is better"
    return "KL from the dense model, lower is better" if task == KL else "accuracy, higher is better"


def budget(slots: int | None, lines: list[Line]) -> str:
    return "no budget" if slots is None else f"budget {slots} ({size(lines)})"


def size(lines: list[Line]) -> str:
    """Give the memory that a table's budget stands for: that of `random`, which keeps nothing but its slots."""
    return decimal(min(lines, key=lambda line: (line.policy != RANDOM_BASELINE, line.nbytes)).nbytes)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def listing(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def protection(rows: Sequence[Row]) -> str:
    """Say what these rows never evict."""
    if rows[0].budget is None:
        return "everything"
    counts = [row.protect_prompt for row in rows if not isinstance(row.protect_prompt, bool)]
    prompt = ["the prompt"] if any(row.protect_prompt is True for row in rows) else []
    if any(counts):
        prompt.append(f"the first {_span(counts)} tokens")
    sinks = _span([row.sinks or 0 for row in rows])
    window = _span([row.window or 0 for row in rows])
    return f"{sinks} sinks, a window of {window} and {' or '.join(prompt) or 'no prompt'}"


def _span(values: Sequence[int]) -> str:
    return str(values[0]) if min(values) == max(values) else f"{min(values)} to {max(values)}"
