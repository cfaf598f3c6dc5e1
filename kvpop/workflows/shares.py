"""How a dense request's bytes divide into what can shrink and what stays."""

from typing import NamedTuple

from rich.filesize import decimal

from kvpop.policy import ModelShape


class StateShares(NamedTuple):
    """The first three are bytes."""

    shrinkable: int
    """In the layers that hold most tokens: those with full attention, if the model has any."""
    sliding: int
    """In layers that a sliding window keeps to fewer."""
    recurrent: int
    sliding_window: int
    """The longest of those windows, or 0."""

    @classmethod
    def of(cls, shape: ModelShape, tokens: int, itemsize: int) -> "StateShares":
        held = [min(tokens, sliding_window or tokens) for sliding_window in shape.sliding_windows]
        most = max(held)
        dense = shape.dense_bytes(most, itemsize)
        # Only the layers that hold most tokens grow with the last of them.
        shrinkable = most * (dense - shape.dense_bytes(most - 1, itemsize))
        recurrent = shape.linear_bytes(itemsize)
        sliding_window = max((each for each in held if each < most), default=0)
        return cls(shrinkable, dense - shrinkable - recurrent, recurrent, sliding_window)

    @property
    def fraction(self) -> float:
        """Of all bytes, those that can shrink."""
        return self.shrinkable / (self.shrinkable + self.sliding + self.recurrent)

    def __str__(self) -> str:
        share = "all" if self.fraction == 1 else f"{self.fraction:.1%}"
        lines = [f"{share} of a request's state can shrink."]
        if self.recurrent:
            lines.append(f"Its recurrent layers keep {decimal(self.recurrent)}, at any budget.")
        if self.sliding:
            lines.append(
                f"Its sliding windows keep {decimal(self.sliding)}, and lose tokens only under a budget below "
                f"{self.sliding_window:,}."
            )
        return "\n".join(lines)
