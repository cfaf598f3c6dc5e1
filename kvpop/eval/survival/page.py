"""The survival page: one HTML file that needs no other."""

import base64
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from kvpop.eval.report.page import render
from kvpop.eval.survival.prompt import prompt_survival
from kvpop.policy import Budget

# The page stores lifetimes in 16 bits, and a browser slows down on more tokens than this.
LONGEST = 32_768


def survival_page(
    texts: Sequence[str],
    ends: Mapping[str, Tensor],
    *,
    prompt_tokens: int,
    budget: Budget,
    model: str,
    seed: int,
    notes: Sequence[str] = (),
) -> str:
    """`texts` has one string a token, and `ends` each policy's lifetimes, `[layers, kv_heads, tokens]`."""
    layers, heads, _ = next(iter(ends.values())).shape
    return render(
        "survival/page.html.jinja",
        model=model,
        seed=seed,
        budget=budget,
        notes=notes,
        survival={name: prompt_survival(each, prompt_tokens) for name, each in ends.items()},
        peaks={name: _peak_slots(each) for name, each in ends.items()},
        data={
            "texts": list(texts),
            "layers": layers,
            "heads": heads,
            "window": budget.window,
            "prompt": prompt_tokens,
            "ends": [
                base64.b64encode(each.numpy().astype("<u2").tobytes()).decode() for each in ends.values()
            ],
        },
    )


def _peak_slots(ends: Tensor) -> int:
    """The most tokens that any head held: budgets per layer, or a soft budget, can pass the nominal one."""
    queries = torch.arange(ends.shape[-1]).expand(ends.shape).contiguous()
    evicted = torch.searchsorted(ends.long().sort().values, queries, right=True)
    return int((queries + 1 - evicted).max())
