"""The survival page, one HTML file that needs no other, and the figures and text that it shows."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from kvpop.eval.report.page import render
from kvpop.policy import Budget

# The page stores lifetimes in 16 bits, and a browser slows down on more tokens than this.
LONGEST = 32_768
_LONGEST_CHARACTER = 4


@dataclass(frozen=True)
class PromptSurvival:
    """Shares of the prompt's tokens that the last query still sees."""

    heads: list[list[float]]
    """For each layer, in each KV head."""
    layers: list[float]
    """For each layer, in at least one of its heads."""

    @property
    def per_head(self) -> float:
        return fmean(share for layer in self.heads for share in layer)

    @property
    def across_heads(self) -> float:
        return fmean(self.layers)


def prompt_survival(ends: Tensor, prompt_tokens: int) -> PromptSurvival:
    """Measure how much of the prompt is left at the end. `ends` is `[layers, kv_heads, tokens]`."""
    alive = ends[..., :prompt_tokens] >= ends.shape[-1]
    in_each_head = alive.double().mean(-1)
    in_any_head = alive.any(1).double().mean(-1)
    return PromptSurvival(in_each_head.tolist(), in_any_head.tolist())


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
    """Render the page. `texts` has one string a token, and `ends` each policy's `[layers, kv_heads, tokens]`."""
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
    """Count the most tokens that any head held. Uneven or soft budgets can pass the nominal one."""
    queries = torch.arange(ends.shape[-1]).expand(ends.shape).contiguous()
    evicted = torch.searchsorted(ends.long().sort().values, queries, right=True)
    return int((queries + 1 - evicted).max())


def token_texts(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int]) -> list[str]:
    """Decode one string a token. A character of several tokens goes to the last, and the others are empty."""
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    texts = []
    before = 0
    start = 0
    for end in range(1, len(tokens) + 1):
        # Decoded after the piece before it, because some tokenizers drop a leading space.
        context = decode(tokens[before:start])
        text = decode(tokens[before:end])[len(context) :]
        can_go_on = end - start < _LONGEST_CHARACTER and end < len(tokens)
        if text.endswith("\ufffd") and can_go_on:
            texts.append("")
        else:
            texts.append(text)
            before = start
            start = end
    return texts
