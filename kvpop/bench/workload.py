"""The sizes and the rivals that the measurements share."""

from dataclasses import dataclass, field, replace

from kvpop.errors import KvpopError
from kvpop.policy import Budget

REFERENCE_BUDGET = Budget(512)
BATCH = 8


@dataclass
class Workload:
    """A run's sizes: `rounds` samples of each short time, each of `steps` calls; `repeats` of each long one."""

    slots: int | None
    shrink: int
    rounds: int
    steps: int
    repeats: int
    scorers: str = ""
    """An export. Without one, random weights under uneven budgets stand in."""
    kvpress: str = ""
    """The Python that has kvpress."""
    budget: Budget = field(init=False)

    def __post_init__(self) -> None:
        for name in ("shrink", "rounds", "steps", "repeats"):
            if getattr(self, name) < 1:
                raise KvpopError(f"--{name} must be at least 1; got {getattr(self, name)}.")
        slots = self.length(REFERENCE_BUDGET.slots) if self.slots is None else self.slots
        self.budget = Budget(slots, window=self.length(REFERENCE_BUDGET.window))

    def length(self, tokens: int) -> int:
        return max(1, tokens // self.shrink)

    def times(self, factor: int) -> "Workload":
        """Return this workload with `factor` times the slots."""
        return replace(self, slots=factor * self.budget.slots)

    @property
    def is_reference(self) -> bool:
        """Whether these are the sizes that the targets were set for."""
        return self.shrink == 1 and self.budget == REFERENCE_BUDGET

    def check_evicts(self, length: int) -> None:
        if length <= self.budget.slots:
            raise KvpopError(
                f"A budget of {self.budget.slots} evicts nothing from {length} tokens, a length that this run "
                "measures. Lower --budget or --shrink."
            )
