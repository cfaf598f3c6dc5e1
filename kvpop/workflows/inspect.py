"""Showing how long each token of a text survives."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from kvpop.cache_config import CacheConfig, CachePlan, Placement, default_size, resolve
from kvpop.data import Prompt
from kvpop.data.readers import blocks_for, read_blocks
from kvpop.errors import KvpopError
from kvpop.eval.rows import RANDOM_BASELINE
from kvpop.eval.settings import Precision
from kvpop.eval.survival import LONGEST, PromptSurvival, prompt_survival, survival_page, token_texts
from kvpop.eval.survival.ends import token_ends
from kvpop.files import atomic_path, check_writable
from kvpop.hf.chat_marks import ChatMarks
from kvpop.hf.completion import Sampling, complete, encode
from kvpop.hf.identity import describe
from kvpop.hf.source import ModelSource
from kvpop.loading import LoadedPolicy, baseline_name, leader, open_policy
from kvpop.policy import Budget
from kvpop.policy.budget import SYSTEM
from kvpop.randomness import own_random_numbers
from kvpop.workflows.models import model_name, open_model, placement_for, shape_if_named

# In characters, on average over a text.
_LONGEST_TOKEN = 16


class Inspection(NamedTuple):
    page: str
    tokens: int
    prompt_tokens: int
    kept: dict[str, PromptSurvival]
    notes: list[str]


@own_random_numbers()
def inspect(
    *,
    policy: list[str],
    output: str,
    prompt: str = "",
    file: str = "",
    prompt_tokens: int | None = None,
    raw: bool = False,
    length: int = 1024,
    model: str = "",
    cache: CacheConfig,
    device: str = "auto",
    dtype: Precision = "auto",
) -> Inspection:
    """Write a page that shows how long each token of a text survives, beside the random policy.

    Args:
        policy: What to show: pretrained, folders or Hub ids of scorers, baselines such as snapkv, or FILE.py:CLASS.
        output: The HTML file to write.
        prompt: The prompt. The text of --file follows it, or else the dense model's own reply.
        file: A text file: the whole text, or what follows --prompt.
        prompt_tokens: Count this many leading tokens as the prompt. The default is those of --prompt, or else up to 64.
        raw: Use --prompt as plain text, without the chat template.
        length: The text, prompt included, is cut after this many tokens. At most 32768.
        model: A Hub id or a folder. The first trained scorers give the default model, size, sinks and window. No policy
            protects the prompt unless you ask.
        device: cpu, cuda or cuda:N.
        dtype: auto is bfloat16 on a GPU (float16 on one without it) and float32 on the CPU.
    """
    if not prompt and not file:
        raise KvpopError("Give a text with --file, a question with --prompt, or both.")
    check_writable(Path(output), inputs=[file], loaded=[model, *policy])
    policies = {name: open_policy(name, shape_if_named(model)) for name in policy}
    policies[RANDOM_BASELINE] = open_policy(baseline_name(RANDOM_BASELINE))
    name = model_name(model, list(policies.values()))
    source = ModelSource(name)
    placement = placement_for(source, [device], dtype)
    plans = _same_size(policies, cache, placement)
    # Of a plan with uneven heads, if there is one, for the notes.
    limits = max((plan.budget for plan in plans.values()), key=lambda budget: budget.allocation is not None)
    # A text that fits the default size still shows which heads evict, and gets a note.
    shortest = limits.slots if cache.has_size else 0
    if not shortest < length <= LONGEST:
        raise KvpopError(
            f"length must be above the budget of {limits.slots} and at most {LONGEST}; got {length}."
        )
    if not file:
        source.check_length(length)
    tokenizer = source.tokenizer
    most = blocks_for(length * _LONGEST_TOKEN)
    blocks = list(islice(read_blocks(file), most)) if file else []
    asked, following = _encode(tokenizer, prompt, "".join(blocks), raw)
    if len(asked) >= length:
        raise KvpopError(f"The prompt alone has {len(asked)} tokens. Raise length above that, or shorten it.")
    tokens = (asked + following)[:length]
    if prompt_tokens is None:
        opening = replace(limits, sinks=0, protect_prompt=True).protected(None)
        prompt_tokens = len(asked) or min(max(opening, 1), len(tokens))
    if not 1 <= prompt_tokens <= len(tokens):
        raise KvpopError(
            f"prompt_tokens must be from 1 to the text's {len(tokens)} tokens; got {prompt_tokens}."
        )
    # The whole text goes through in one call, so True would protect all of it.
    is_system = limits.protect_prompt == SYSTEM
    protected = limits.protected(
        ChatMarks.of(tokenizer).system_length(tokens) if is_system else prompt_tokens
    )
    protection = protected if cache.protect_prompt else False
    limits = replace(limits, protect_prompt=protection)

    network = open_model(name, device, dtype)
    identity = describe(network)
    for loaded in policies.values():
        loaded.check_model(identity, cache.allow_other_weights)
    seed = cache.seed or 0
    if not file:
        tokens += complete(network, tokenizer, [asked], Sampling(length - len(asked)), [seed])[0].tokens
    ends = {
        label: token_ends(network, plan.protecting(protection), torch.tensor(tokens))
        for label, plan in plans.items()
    }

    notes = list(_notes(len(tokens), len(asked) + len(following), len(blocks) == most, limits))
    texts = token_texts(tokenizer, tokens)
    page = survival_page(
        texts, ends, prompt_tokens=prompt_tokens, budget=limits, model=name, seed=seed, notes=notes
    )
    with atomic_path(output) as draft:
        draft.write_text(page, encoding="utf-8")
    kept = {label: prompt_survival(lifetime, prompt_tokens) for label, lifetime in ends.items()}
    return Inspection(output, len(tokens), prompt_tokens, kept, notes)


def _same_size(
    policies: dict[str, LoadedPolicy], asked: CacheConfig, placement: Placement
) -> dict[str, CachePlan]:
    """Return a plan for each policy. All have the same slots and bits, and fit the memory if one is given."""
    first = leader(list(policies.values()))
    shared = asked.or_else(
        CacheConfig(sinks=first.policy.sinks, window=first.policy.window, protect_prompt=False)
    )
    if not shared.has_size:
        shared = shared.or_else(default_size(first, placement))

    def resolved(config: CacheConfig) -> dict[str, CachePlan]:
        return {label: resolve(loaded, config, placement) for label, loaded in policies.items()}

    shared = replace(shared, bits=max(plan.budget.bits for plan in resolved(shared).values()))
    slots = min(plan.budget.slots for plan in resolved(shared).values())
    return resolved(replace(shared, budget=slots, memory=None))


def _encode(
    tokenizer: PreTrainedTokenizerBase, prompt: str, text: str, raw: bool
) -> tuple[list[int], list[int]]:
    """The tokens of the prompt, and of the text that follows it."""
    if not prompt:
        return [], encode(tokenizer, Prompt("", None, text))
    messages = None if raw or not tokenizer.chat_template else [{"role": "user", "content": prompt}]
    following = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return encode(tokenizer, Prompt("", messages, prompt)), list(following)


def _notes(shown: int, given: int, unread: bool, limits: Budget) -> Iterator[str]:
    if given > shown:
        yield f"The text was cut from {'over ' * unread}{given} tokens to {shown}. Raise --length to see more."
    if shown <= limits.slots:
        uneven = ", so only heads with fewer slots evict" if limits.allocation else ""
        yield (
            f"All {shown} tokens fit the budget of {limits.slots}{uneven}. "
            "To see all heads evict, lower --budget or give more text."
        )
