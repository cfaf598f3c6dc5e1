"""Generating for a batch of prompts, such that a row's text does not depend on the rest of its batch."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kvpop.data import Prompt, render_chat
from kvpop.data.reasoning import is_mark
from kvpop.errors import KvpopError
from kvpop.hf.cache import FixedCache
from kvpop.hf.overflow import LogitsWatch, check_finite

_CONTEXT = 8


@dataclass(frozen=True)
class Sampling:
    """A setting of None is the model's own. A temperature of 0 is greedy."""

    max_new_tokens: int
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise KvpopError(f"max_new_tokens must be 1 or more; got {self.max_new_tokens}.")
        if not (self.temperature or 0) >= 0 or not 0 <= (self.top_p or 0) <= 1 or (self.top_k or 0) < 0:
            raise KvpopError("temperature and top_k must be 0 or more, and top_p between 0 and 1.")

    def describe(self) -> dict[str, Any]:
        """Return it as `digest` takes it."""
        return {
            "max_new_tokens": self.max_new_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
        }

    def or_else(self, own: Any) -> "Sampling":
        """With the settings of `own`, the model's generation config, in place of those that are None."""
        temperature = (own.temperature or 1.0) if own.do_sample else 0.0
        defaults = {"temperature": temperature, "top_p": own.top_p, "top_k": own.top_k}
        return replace(
            self, **{name: value for name, value in defaults.items() if getattr(self, name) is None}
        )

    def processors(self, own: Any, seeds: Sequence[int]) -> LogitsProcessorList:
        """What makes a greedy search sample."""
        chosen = self.or_else(own)
        if not chosen.temperature:
            return LogitsProcessorList()
        steps = LogitsProcessorList([TemperatureLogitsWarper(float(chosen.temperature))])
        if chosen.top_k:
            steps.append(TopKLogitsWarper(chosen.top_k))
        if chosen.top_p is not None:
            steps.append(TopPLogitsWarper(chosen.top_p))
        if own.min_p:
            steps.append(MinPLogitsWarper(own.min_p))
        return LogitsProcessorList([*steps, _GumbelNoise(seeds)])


def sample_seed(seed: int, name: str) -> int:
    """The seed of one sample, whichever batch it runs in."""
    return int.from_bytes(hashlib.blake2b(f"{seed},{name}".encode(), digest_size=7).digest())


class _GumbelNoise:
    """The argmax of logits plus this noise is a sample. Each row draws from a generator of its own."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        self._generators: list[torch.Generator] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._generators = self._generators or [
            torch.Generator(scores.device).manual_seed(s) for s in self._seeds
        ]
        noise = torch.empty_like(scores)
        for row, generator in zip(noise, self._generators, strict=True):
            row.exponential_(generator=generator)
        return scores - noise.clamp_(min=1e-30).log_()


class Completion(NamedTuple):
    tokens: list[int]
    """What was generated, with the token that ended it."""
    text: str
    truncated: bool
    """Whether it ran into max_new_tokens."""


def encode(tokenizer: PreTrainedTokenizerBase, prompt: Prompt) -> list[int]:
    if prompt.messages is None:
        return list(tokenizer(prompt.text, verbose=False)["input_ids"])
    text = render_chat(tokenizer, prompt.messages, tools=prompt.tools, add_generation_prompt=True)
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def decode(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
    """Without special tokens, but for those that mark reasoning.

    Give the tokens that they come `after`, and a space between the two is kept.
    """
    added = tokenizer.added_tokens_decoder
    hidden = {each for each, token in added.items() if token.special and not is_mark(token.content)}
    before, own = ([each for each in part if each not in hidden] for part in (after[-_CONTEXT:], tokens))
    start = tokenizer.decode(before)
    whole = tokenizer.decode(before + own)
    return whole[len(start) :] if whole.startswith(start) else tokenizer.decode(own)


def complete(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    seeds: Sequence[int],
    cache: FixedCache | None = None,
    compile: bool | None = None,
    **options: Any,
) -> list[Completion]:
    """Continue each prompt, in `cache` or else densely. `options` go on to `generate`."""
    if compile is not None:
        options["disable_compile"] = not compile
    own = model.generation_config
    eos = tokenizer.eos_token_id if own.eos_token_id is None else own.eos_token_id
    stops = eos if isinstance(eos, list) else [eos]
    rows = [torch.tensor(prompt, device=model.device) for prompt in prompts]
    input_ids = pad_sequence(rows, batch_first=True, padding_side="left", padding_value=stops[0])
    watch = LogitsWatch(model.device)
    output = model.generate(
        input_ids=input_ids,
        attention_mask=pad_sequence(
            [torch.ones_like(row) for row in rows], batch_first=True, padding_side="left"
        ),
        max_new_tokens=sampling.max_new_tokens,
        do_sample=False,
        num_beams=1,
        logits_processor=LogitsProcessorList([watch, *sampling.processors(own, seeds)]),
        eos_token_id=stops,
        pad_token_id=stops[0],
        **(cache.as_argument() if cache is not None else {}),
        **options,
    )
    check_finite(watch.total, model.dtype)
    completions = []
    for tokens in output[:, input_ids.shape[1] :].tolist():
        end = next((index + 1 for index, token in enumerate(tokens) if token in stops), None)
        text = decode(tokenizer, tokens[:end])
        completions.append(
            Completion(tokens[:end], text, end is None and len(tokens) == sampling.max_new_tokens)
        )
    return completions
