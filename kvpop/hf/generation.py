"""What an attached model's `generate` checks and prepares before transformers' own runs.

Only here is the whole conversation in view: the forward pass receives just the tokens that transformers
takes to be new, and cannot tell that the ones before them have changed.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel

from kvpop.cache.state import UNKNOWN_HISTORY, CacheState, checksum
from kvpop.errors import KvpopError
from kvpop.hf.cache import NO_ROLLBACK, cache_among
from kvpop.hf.routing import real_tokens
from kvpop.hf.shadows import shadowed


def guarded_generation(model: PreTrainedModel) -> AbstractContextManager[None]:
    generate = model.generate

    @wraps(generate)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return _generate(model, generate, *args, **kwargs)

    shadows: dict[str, Any] = {"generate": guarded}
    if model.config.model_type == "phi3":
        # Phi3's own version throws the caller's cache away at its original context length.
        shadows["prepare_inputs_for_generation"] = GenerationMixin.prepare_inputs_for_generation.__get__(
            model
        )
    return shadowed(model, shadows)


def _generate(
    model: PreTrainedModel,
    generate: Callable[..., Any],
    inputs: Tensor | None = None,
    generation_config: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def setting(name: str) -> Any:
        given = [
            kwargs.get(name),
            getattr(generation_config, name, None),
            getattr(model.generation_config, name, None),
        ]
        return next((value for value in given if value is not None), None)

    cache = cache_among(kwargs, model)
    if any(setting(name) for name in ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")):
        raise KvpopError(NO_ROLLBACK)
    if kwargs.get("use_cache") is False:
        raise KvpopError("use_cache=False would bypass kvpop's cache. Leave it out.")
    chunk_size = setting("prefill_chunk_size") or cache._chunk_size
    # Fine-tunes often ship with use_cache off, and Gemma3 with a cache of its own. kvpop does the chunking.
    overrides = {"use_cache": True, "cache_implementation": None, "prefill_chunk_size": None}
    kwargs |= {name: value for name, value in overrides.items() if setting(name) not in (None, value)}
    input_ids = kwargs.get("input_ids") if inputs is None else inputs
    if input_ids is None or kwargs.get("inputs_embeds") is not None:
        with cache._one_call(0, None, rows_may_multiply=True):
            return generate(inputs, generation_config, *args, **kwargs)

    if kwargs.get("attention_mask") is None:
        kwargs["attention_mask"] = _mask_from_padding(
            input_ids, setting("pad_token_id"), setting("eos_token_id")
        )
    mask, seen = kwargs["attention_mask"], cache.get_seq_length()
    # Refuses a mask of the wrong shape before the history's check reorders the rows.
    real_tokens(mask, *input_ids.shape)
    if seen:
        _check_history(cache._state, input_ids, mask)
    unseen = mask.shape[1] - seen
    if not mask[:, -1].all():
        raise KvpopError("A row ends in padding, so it has no token to continue from. Pad on the left.")
    cache._check_length(int(mask.sum(1).max()) + (setting("max_new_tokens") or 1) - 1)
    with cache._one_call(unseen, mask[:, seen:].bool(), rows_may_multiply=True):
        # transformers feeds what is left: the last chunk.
        early = (unseen - 1) // chunk_size * chunk_size
        if early and mask.shape == input_ids.shape and not setting("output_hidden_states"):
            cache._feed(input_ids[:, seen : seen + early], mask[:, seen : seen + early].bool(), chunk_size)
        return generate(inputs, generation_config, *args, **kwargs)


def _mask_from_padding(input_ids: Tensor, pad: int | None, eos: int | list[int] | None) -> Tensor:
    """The mask that transformers would infer."""
    if pad is None or pad in (eos if isinstance(eos, list) else [eos]):
        return torch.ones_like(input_ids)
    return (input_ids != pad).long()


def _check_history(state: CacheState, input_ids: Tensor, mask: Tensor) -> None:
    """Give each row the cached sequence that it continues. That also picks the winner after a beam search."""
    seen, rows = state.columns, state.rows
    if mask.shape[1] <= seen:
        raise KvpopError(
            f"The cache has seen {seen} tokens and generate() was given {mask.shape[1]}, so none is new. Pass the "
            "whole conversation with its new tokens (after cache.prefill, leave the prompt's last token for "
            "generate), or call cache.reset() to start another."
        )
    matches = mask[:, :seen].sum(1, keepdim=True).to(rows.lengths) == rows.lengths
    if mask.shape == input_ids.shape:
        given = checksum(input_ids[:, :seen]).to(rows.checksums)[:, None]
        matches &= (given == rows.checksums) | (rows.checksums == UNKNOWN_HISTORY)
    if len(matches) == state.batch and matches.diagonal().all():
        return
    unverified = mask.shape != input_ids.shape or (rows.checksums == UNKNOWN_HISTORY).any()
    if not matches.any(1).all() or (unverified and state.batch > 1):
        raise KvpopError(
            f"The first {seen} tokens given to generate(), or their attention mask, are not those that the cache "
            "has seen. Append new tokens to the last output (and ones to its mask), or call cache.reset()."
        )
    state.select_rows(matches.byte().argmax(1))
