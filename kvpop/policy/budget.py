"""How many tokens a KV head may hold, and which of them are safe from eviction."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Final, Literal

import torch
from torch import Tensor

from kvpop.errors import KvpopError
from kvpop.kernels import FULL_PRECISION
from kvpop.policy.allocation import EVEN, Allocation
from kvpop.policy.rule import LayerRule
from kvpop.policy.shape import ModelShape

_TEXT_PROMPT = 64
MOST_SLOTS = 2**48
SYSTEM: Final = "system"
Protection = bool | int | Literal["system"]


@dataclass(frozen=True)
class Budget:
    """`slots` tokens a KV head: the first `sinks`, the newest `window`, and the best of the rest.

    `protect_prompt` also keeps the whole prompt (True), its system message, or that many leading tokens. With an
    `allocation`, `slots` is the mean over layers and heads. Below 16 `bits`, the slots after the window and the sinks
    are quantized.
    """

    slots: int
    sinks: int = 4
    window: int = 32
    protect_prompt: Protection = False
    allocation: Allocation | None = None
    bits: int = FULL_PRECISION

    def __post_init__(self) -> None:
        for name, value, least in (
            ("budget", self.slots, 1),
            ("sinks", self.sinks, 0),
            ("window", self.window, 1),
        ):
            if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
                raise KvpopError(f"{name} must be a whole number of tokens, at least {least}; got {value!r}.")
        if not isinstance(self.bits, Integral) or self.bits not in (FULL_PRECISION, 8, 4):
            raise KvpopError(f"bits must be 16 (the model's own dtype), 8 or 4; got {self.bits!r}.")
        for name in ("slots", "sinks", "window", "bits"):
            # Triton takes none of NumPy's integers.
            object.__setattr__(self, name, int(getattr(self, name)))
        if self.slots > MOST_SLOTS:
            raise KvpopError(f"No memory could hold a budget of {self.slots} slots. Lower it.")
        is_count = isinstance(self.protect_prompt, Integral) and int(self.protect_prompt) >= 0
        if not is_count and self.protect_prompt != SYSTEM:
            raise KvpopError(
                "protect_prompt must be true, false, system or a count of leading tokens; "
                f"got {self.protect_prompt!r}."
            )
        if self.slots <= self.sinks + self.window:
            raise KvpopError(
                f"A budget of {self.slots} is not above sinks + window ({self.sinks} + {self.window}). "
                f"Raise budget to at least {self.sinks + self.window + 1}, or lower window."
            )
        self.protected(0)

    def arguments(self) -> dict[str, Any]:
        """Return these settings as `kvpop.attach` names them."""
        others = {name: value for name, value in vars(self).items() if name != "slots"}
        return {"budget": self.slots, **others, "allocation": self.allocation or EVEN}

    def describe(self) -> dict[str, Any]:
        """Return all that decides which tokens stay, and how, as `digest` takes it."""
        allocation = self.allocation
        return {
            "slots": self.slots,
            "sinks": self.sinks,
            "window": self.window,
            "protect_prompt": self.protect_prompt,
            "allocation": allocation and {"shares": allocation.shares, "by_budget": allocation.by_budget},
            "bits": self.bits,
        }

    def rules(self, shape: ModelShape, protected: int = 0) -> list[LayerRule]:
        """One for each layer. Every head has room for `protected` leading tokens and the window."""
        if self.allocation is None:
            slots: list[tuple[int, ...]] = [(self.slots,)] * shape.layers
        else:
            slots = self.allocation.slots(shape, self.slots, self.least(protected))
        return [
            LayerRule(
                layer,
                max(heads),
                self.window,
                sliding_window,
                heads if len(set(heads)) > 1 else None,
                shape.lenders.count(layer),
            )
            for layer, (heads, sliding_window) in enumerate(zip(slots, shape.sliding_windows, strict=True))
        ]

    def least(self, protected: int = 0) -> int:
        """The fewest slots that an allocation may leave a head."""
        return min(self.slots, max(protected, self.protected(0)) + self.window + 1)

    @property
    def protects_each_its_own(self) -> bool:
        """Whether the count of protected tokens depends on the prompt."""
        return self.protect_prompt is True or self.protect_prompt == SYSTEM

    @property
    def plain_protection(self) -> bool | int:
        """`protect_prompt`, for work that does not look for system messages."""
        if isinstance(self.protect_prompt, str):
            raise KvpopError(
                'protect_prompt="system" is for generating and serving. Here, give true or a count of leading tokens.'
            )
        return self.protect_prompt

    @property
    def sized_by_prompt(self) -> bool:
        """Whether a head's slots depend on the prompt's length, so that rows of one cache affect each other."""
        return self.allocation is not None and self.protects_each_its_own

    def head_slots(self, shape: ModelShape) -> Tensor:
        """Each head's slots `[layers, H]`, before any room is made for a prompt. `H` is the most of any layer."""
        rules = replace(self, protect_prompt=False).rules(shape)
        rows = (rule.head_slots or () for rule in rules)
        return torch.tensor(
            [row + (rule.slots,) * (shape.kv_heads - len(row)) for row, rule in zip(rows, rules, strict=True)]
        )

    def decay_spans(self, slots: Tensor, mean: int | None = None) -> Tensor:
        """Over how many tokens heads of `slots` apply their decay once.

        A head above the mean is one that looks far back, where age says little, so its span grows faster. Give the
        `mean` of training, and a head of a given size behaves as it did when the slots were shared out.
        """
        return slots * (slots / (mean or self.slots)).clamp(min=1)

    def protected(self, prompt_length: int | None) -> int:
        """Count the leading tokens that are never evicted.

        Args:
            prompt_length: Under `SYSTEM`, that of the system message. Plain text (None) has no prompt: its opening
                stands in.
        """
        if prompt_length is None:
            prompt_length = min(_TEXT_PROMPT, (self.slots - self.window) // 2)
        count = prompt_length if self.protects_each_its_own else int(self.protect_prompt)
        if count > self.slots - self.window:
            what = "system message" if self.protect_prompt == SYSTEM else "prompt"
            raise KvpopError(
                f"A protected {what} of {count} tokens does not fit a budget of {self.slots} with a window of "
                f"{self.window}. Raise budget to at least {count + self.window}, or memory to match, or set "
                f"protect_prompt to false or to a count of at most {self.slots - self.window} leading tokens."
            )
        return max(self.sinks, count)
