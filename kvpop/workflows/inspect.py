"""Showing how long each token of a text survives."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from kvpop.data import Prompt
from kvpop.data.readers import blocks_for, read_blocks
from kvpop.errors import KvpopError
from kvpop.eval.rows import NULL
from kvpop.eval.settings import Precision
from kvpop.eval.survival import LONGEST, PromptSurvival, prompt_survival, survival_page, token_texts
from kvpop.eval.survival.ends import token_ends
from kvpop.files import atomic_path, check_writable
from kvpop.hf.attach import attach
from kvpop.hf.completion import Sampling, complete, encode
from kvpop.hf.models import load_tokenizer
from kvpop.hf.source import ModelSource
from kvpop.loading import leader, open_policy
from kvpop.policy import Budget
from kvpop.workflows.models import model_name, open_model, room_for, shipped_for

# In characters, on average over a text.
_LONGEST_TOKEN = 16


class Inspection(NamedTuple):
    page: str
    tokens: int
    prompt_tokens: int
    kept: dict[str, PromptSurvival]
    notes: list[str]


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
    budget: int | None = None,
    sinks: int | None = None,
    window: int | None = None,
    protect_prompt: bool | int = False,
    memory: int | str | None = None,
    bits: int = 16,
    seed: int = 0,
    allow_other_weights: bool = False,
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
        model: A Hub id or a folder. The first trained scorers give the default model, budget, sinks and window.
        budget: How many tokens each attention head keeps, on average.
        sinks: How many of the first tokens always stay.
        window: How many of the newest tokens always stay.
        protect_prompt: Never evict the prompt (true), or so many of the first tokens.
        memory: In place of a budget, the most that a request may take: bytes, or a size such as 6MB.
        bits: 16 stores keys and values in the model's dtype. 8 and 4 round them, so that more fit the same bytes.
        seed: For the reply, and for policies that draw at random.
        allow_other_weights: Accept scorers that were trained for other weights of the same shape.
        device: cpu, cuda or cuda:N.
        dtype: auto is bfloat16 on a GPU (float16 on one without it) and float32 on the CPU.
    """
    if not prompt and not file:
        raise KvpopError("Give a text with --file, a question with --prompt, or both.")
    check_writable(Path(output), inputs=[file])
    policies = {name: open_policy(name, shipped_for(model)) for name in [*policy, NULL]}
    name = model_name(model, list(policies.values()))
    room = None if memory is None else room_for(memory, ModelSource(name), [device], dtype)
    limits = leader(list(policies.values())).budget(budget, sinks, window, protect_prompt, bits, room)
    if room is not None:
        limits = replace(limits, slots=min(room.slots(each.policy, limits) for each in policies.values()))
    if not limits.slots < length <= LONGEST:
        raise KvpopError(
            f"length must be above the budget of {limits.slots} and at most {LONGEST}; got {length}."
        )
    tokenizer = load_tokenizer(name)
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
    protected = limits.protected(prompt_tokens)
    limits = replace(limits, protect_prompt=protected if protect_prompt else False)

    network = open_model(name, device, dtype)
    settings = {"seed": seed, "allow_other_weights": allow_other_weights, **limits.arguments()}
    # Each policy keeps its own.
    del settings["allocation"]
    for each in policies.values():
        # A policy that does not suit the model is refused here, before the long work.
        with attach(network, each, **settings):
            pass
    if not file:
        tokens += complete(network, tokenizer, [asked], Sampling(length - len(asked)), [seed])[0].tokens
    ends = {
        label: token_ends(network, each, torch.tensor(tokens), **settings) for label, each in policies.items()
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
