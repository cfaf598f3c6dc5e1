"""What a measurement returns: raw figures, and the ratios between them."""

from dataclasses import dataclass, field, replace
from statistics import median
from typing import Literal, NamedTuple

Unit = Literal["seconds", "bytes", "requests", "tokens", "share", "count"]


class Cost(NamedTuple):
    """The matmul operations that a piece of work cannot avoid, and the bytes it must read or write."""

    operations: float
    nbytes: float
    dtype: str


@dataclass(frozen=True)
class Figure:
    name: str
    unit: Unit
    samples: list[float]
    cost: Cost | None = None
    curve: tuple[str, int] | None = None
    """The line of the plot that it is a point of, and its length in tokens."""

    @property
    def median(self) -> float:
        return median(self.samples)

    def scaled(self, factor: float) -> "Figure":
        """Return the figure for `factor` times the work."""
        cost = self.cost and Cost(self.cost.operations * factor, self.cost.nbytes * factor, self.cost.dtype)
        return replace(self, samples=[sample * factor for sample in self.samples], cost=cost)


class RatioTarget(NamedTuple):
    """The bound that a ratio should meet."""

    relation: Literal["at most", "at least", "exactly"]
    bound: float
    device: Literal["cpu", "cuda"] | None = None
    """The only kind of device that it is set for."""

    def met_by(self, value: float) -> bool:
        if self.relation == "at most":
            return value <= self.bound
        if self.relation == "at least":
            return value >= self.bound
        return value == self.bound


@dataclass(frozen=True)
class Ratio:
    name: str
    numerator: Figure
    denominator: Figure
    target: RatioTarget | None = None

    @classmethod
    def of(cls, numerator: Figure, denominator: Figure, target: RatioTarget | None = None) -> "Ratio":
        return cls(f"{numerator.name} / {denominator.name}", numerator, denominator, target)

    @property
    def value(self) -> float | None:
        """The ratio of the medians, or None if the denominator was too small to measure."""
        return self.numerator.median / self.denominator.median if self.denominator.median > 0 else None


@dataclass
class Result:
    title: str
    ratios: list[Ratio] = field(default_factory=list)

    @property
    def figures(self) -> list[Figure]:
        used = (figure for ratio in self.ratios for figure in (ratio.denominator, ratio.numerator))
        return list({figure.name: figure for figure in used}.values())
