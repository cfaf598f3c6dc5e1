"""What a measurement returns: raw figures, and the ratios between them."""

from dataclasses import dataclass, field
from statistics import median
from typing import Literal, NamedTuple

Unit = Literal["seconds", "bytes"]


@dataclass(frozen=True)
class Figure:
    name: str
    unit: Unit
    samples: list[float]

    @property
    def median(self) -> float:
        return median(self.samples)


class Target(NamedTuple):
    relation: Literal["at most", "at least", "exactly"]
    bound: float

    def met_by(self, value: float) -> bool:
        outcomes = {"at most": value <= self.bound, "at least": value >= self.bound}
        return outcomes.get(self.relation, value == self.bound)


@dataclass(frozen=True)
class Ratio:
    name: str
    numerator: Figure
    denominator: Figure
    target: Target | None = None

    @property
    def value(self) -> float | None:
        """Of the medians. None if the denominator was too small to measure."""
        return self.numerator.median / self.denominator.median if self.denominator.median > 0 else None


@dataclass
class Result:
    title: str
    ratios: list[Ratio] = field(default_factory=list)

    @property
    def figures(self) -> list[Figure]:
        used = (figure for ratio in self.ratios for figure in (ratio.denominator, ratio.numerator))
        return list({figure.name: figure for figure in used}.values())
