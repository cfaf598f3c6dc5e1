"""Generating for a batch of prompts, such that a row's text does not depend on the rest of its batch."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import (
    EpsilonLogitsWarper,
    EtaLogitsWarper,
    GenerationConfig,
    LogitsProcessorList,
    MinPLogitsWarper,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StoppingCriteriaList,
    StopStringCriteria,
    TemperatureLogitsWarper,
    TopHLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from kvpop.data import Prompt, render_chat
from kvpop.data.reasoning import is_mark
from kvpop.errors import KvpopError
from kvpop.hf.cache import FixedCache
from kvpop.hf.overflow import LogitsWatch, check_finite
from kvpop.hf.patches import patched

_CONTEXT = 8
# What `generate` gets to see of a model's generation config. Sampling and stopping are done here, and the
# rest would change the search, the cache or the form of the output.
_PASSED_ON = (
    "repetition_penalty",
    "encoder_repetition_penalty",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "bad_words_ids",
    "sequence_bias",
    "suppress_tokens",
    "begin_suppress_tokens",
    "min_new_tokens",
    "exponential_decay_length_penalty",
    "remove_invalid_values",
    "compile_config",
    "disable_compile",
)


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

    def for_samples(self, count: int, own: Any) -> "Sampling":
        """Return settings under which `count` replies to one prompt can differ. `own` is the generation config.

        A model that does not sample does so for several replies, or if top_p or top_k is given.
        """
        wanted = count > 1 or self.top_p is not None or self.top_k is not None
        chosen = self
        if wanted and self.temperature is None and not own.do_sample:
            chosen = replace(self, temperature=own.temperature or 1.0)
        if count > 1:
            chosen.or_else(own).check_varies(count)
        return chosen

    def check_varies(self, count: int) -> None:
        """Refuse to write one reply `count` times."""
        for name, greedy in (("temperature", 0), ("top_k", 1), ("top_p", 0)):
            if count > 1 and getattr(self, name) == greedy:
                raise KvpopError(
                    f"With {name} {greedy}, all {count} samples would be the same. "
                    f"Give a higher --{name}, or --samples 1."
                )

    def or_else(self, own: Any) -> "Sampling":
        """With the settings of `own`, the model's generation config, in place of those that are None."""
        temperature = 1.0 if own.temperature is None else own.temperature
        defaults = {
            "temperature": temperature if own.do_sample else 0.0,
            "top_p": own.top_p,
            # Configs that were written for vLLM turn it off with -1.
            "top_k": own.top_k and max(own.top_k, 0),
        }
        return replace(
            self, **{name: value for name, value in defaults.items() if getattr(self, name) is None}
        )

    def processors(self, own: Any, seeds: Sequence[int]) -> LogitsProcessorList:
        """What makes a greedy search sample."""
        chosen = self.for_samples(1, own).or_else(own)
        if not chosen.temperature:
            return LogitsProcessorList()
        steps = LogitsProcessorList([TemperatureLogitsWarper(float(chosen.temperature))])
        if own.top_h:
            steps.append(TopHLogitsWarper(own.top_h))
        if chosen.top_k:
            steps.append(TopKLogitsWarper(chosen.top_k))
        if chosen.top_p is not None:
            steps.append(TopPLogitsWarper(chosen.top_p))
        if own.min_p:
            steps.append(MinPLogitsWarper(own.min_p))
        for value, warper in (
            (own.typical_p, TypicalLogitsWarper),
            (own.epsilon_cutoff, EpsilonLogitsWarper),
            (own.eta_cutoff, EtaLogitsWarper),
        ):
            if 0 < (value or 0) < 1:
                steps.append(warper(value))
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


class _StopStrings(StopStringCriteria):
    """Also notes where each row met one, since `generate` pads a row that has stopped."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, strings: str | list[str]) -> None:
        super().__init__(tokenizer, strings)
        self.met: list[Tensor] = []

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        self.met.append(super().__call__(input_ids, scores, **kwargs))
        return self.met[-1]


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
    stops = _stop_tokens(own, tokenizer)
    strings = [_StopStrings(tokenizer, own.stop_strings)] if own.stop_strings else []
    width = max(map(len, prompts))
    # Penalties count padding too, so a row is padded with a token that it has anyway.
    padded = [[prompt[0]] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    passed_on = GenerationConfig(**{name: getattr(own, name) for name in _PASSED_ON})
    watch = LogitsWatch(model.device)
    # An argument would not do: transformers fills what it leaves unset from the model's config.
    with patched(model, {"generation_config": passed_on}):
        output = model.generate(
            input_ids=torch.tensor(padded, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=sampling.max_new_tokens,
            logits_processor=LogitsProcessorList([watch, *sampling.processors(own, seeds)]),
            stopping_criteria=StoppingCriteriaList(strings),
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else None,
            **(cache.as_argument() if cache is not None else {}),
            **options,
        )
    check_finite(watch.total, model.dtype)
    written = output[:, width:].cpu()
    ends = torch.isin(written, torch.tensor(stops, dtype=written.dtype))
    for criterion in strings:
        ends |= torch.stack(criterion.met, 1).cpu()[:, : written.shape[1]]
    completions = []
    for tokens, ended in zip(written.tolist(), ends.tolist(), strict=True):
        end = ended.index(True) + 1 if any(ended) else None
        completions.append(Completion(tokens[:end], decode(tokenizer, tokens[:end]), end is None))
    return completions


def _stop_tokens(own: Any, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return those of the generation config, or else the tokenizer's."""
    eos = tokenizer.eos_token_id if own.eos_token_id in (None, []) else own.eos_token_id
    return [eos] if isinstance(eos, int) else list(eos or [])
