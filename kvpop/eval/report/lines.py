"""What a summary holds."""

from dataclasses import dataclass

from kvpop.eval.statistics import Comparison, IntervalEstimate

KL = "kl"


@dataclass(frozen=True)
class Line:
    """One policy on one task at one budget. Scores are means over cases; the other figures, over samples."""

    task: str
    budget: int | None
    policy: str
    cases: int
    seeds: int
    samples: int
    score: IntervalEstimate
    seed_means: dict[int, float]
    top1: float | None
    generated: float | None
    truncated: float | None
    evicted: float
    tokens: float
    compression: float | None
    """1 - budget / tokens, and 0 if the budget holds them all."""
    peak_slots: int
    nbytes: int
    """The most that one sequence took."""
    protection: str
    allocation: str
    """even, by layer or by head. With the last two, the budget is the mean over heads."""
    against: dict[str, Comparison]


@dataclass(frozen=True)
class Summary:
    """`lines` are in the order of tables: by task, then dense, then from the largest budget down."""

    lines: list[Line]
    policies: list[str]
    """Dense and the references first, then the best first."""
    against: list[str]
    notes: list[str]
    conclusion: str = ""

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(line.task for line in self.lines))

    def sections(self, task: str) -> dict[int | None, list[Line]]:
        """Group the lines of one task by budget."""
        sections: dict[int | None, list[Line]] = {}
        for line in self.lines:
            if line.task == task:
                sections.setdefault(line.budget, []).append(line)
        return sections
