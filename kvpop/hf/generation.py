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

from kvpop.cache.history import REWRITTEN
from kvpop.cache.sequences import Sequences
from kvpop.errors import KvpopError
from kvpop.hf.cache import NO_ROLLBACK, cache_among, default_chunk_size
from kvpop.hf.linear import CACHE_ARGUMENTS
from kvpop.hf.patches import patched
from kvpop.hf.routing import real_tokens
from kvpop.hf.session import Session
from kvpop.hf.wrappers import check_call

WORTH_COMPILING = 2048
"""New tokens. On a GPU transformers compiles every step unless told not to, which a short reply never pays back."""


def guarded_generation(model: PreTrainedModel) -> AbstractContextManager[None]:
    generate = model.generate

    @wraps(generate)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        _, session = cache_among(kwargs, model)
        with session.alone(), patched(session, {"generating": True}):
            return _generate(model, generate, *args, **kwargs)

    patches: dict[str, Any] = {"generate": guarded}
    if model.config.model_type == "phi3":
        # Phi3's own version throws the caller's cache away at its original context length.
        plain = GenerationMixin.prepare_inputs_for_generation
        patches[plain.__name__] = plain.__get__(model)
    return patched(model, patches)


def _generate(
    model: PreTrainedModel,
    generate: Callable[..., Any],
    inputs: Tensor | None = None,
    generation_config: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def setting(name: str) -> Any:
        configured = (getattr(config, name, None) for config in (generation_config, model.generation_config))
        return next((value for value in (kwargs.get(name), *configured) if value is not None), None)

    cache, session = cache_among(kwargs, model)
    kwargs = {name: kwargs[name] for name in kwargs.keys() - CACHE_ARGUMENTS} | cache.as_argument()
    if any(setting(name) for name in ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")):
        raise KvpopError(NO_ROLLBACK)
    check_call(kwargs | {name: setting(name) for name in ("output_attentions", "cache_implementation")})
    if kwargs.get("use_cache") is False:
        raise KvpopError("use_cache=False would bypass kvpop's cache. Leave it out.")
    chunk_size = setting("prefill_chunk_size") or default_chunk_size(model)
    # Fine-tunes often ship with use_cache off, and Gemma3 with a cache of its own. kvpop does the chunking.
    overrides = {"use_cache": True, "cache_implementation": None, "prefill_chunk_size": None}
    kwargs |= {name: value for name, value in overrides.items() if setting(name) not in (None, value)}
    input_ids = kwargs.get("input_ids") if inputs is None else inputs
    if setting("disable_compile") is None and setting("compile_config") is None:
        prompt_length = 0 if input_ids is None else input_ids.shape[1]
        longest_reply = setting("max_new_tokens") or (setting("max_length") or 0) - prompt_length
        kwargs["disable_compile"] = longest_reply < WORTH_COMPILING
    if input_ids is None or kwargs.get("inputs_embeds") is not None:
        return generate(inputs, generation_config, *args, **kwargs)

    if kwargs.get("attention_mask") is None:
        # The mask that transformers would infer.
        pad = setting("pad_token_id")
        eos = setting("eos_token_id")
        known = pad is not None and pad not in (eos if isinstance(eos, list) else [eos])
        kwargs["attention_mask"] = (input_ids != pad).long() if known else torch.ones_like(input_ids)
    # Refuses a mask of the wrong shape before the history's check reorders the rows.
    real_tokens(kwargs["attention_mask"], *input_ids.shape)
    real = kwargs["attention_mask"].bool().to(model.device)
    if not real[:, -1].all():
        raise KvpopError("A row ends in padding, so it has no token to continue from. Pad on the left.")
    session.attachment.check_length(int(real.sum(1).max()) + (setting("max_new_tokens") or 1) - 1)
    whole = input_ids if real.shape == input_ids.shape else None
    went_back = session.held is not None and _find_history(session, session.held, whole, real)
    with session.one_call(whole, real):
        assert session.held is not None
        if whole is not None:
            unseen = real & (real.cumsum(1) > session.held.rows.lengths[:, None])
            # transformers feeds the columns from `stop` on: the last chunk, of which no row may have seen any.
            seen = int(((real & ~unseen).any(0).cpu() * torch.arange(1, real.shape[1] + 1)).max())
            # Only a conversation that has gone back once pays for a snapshot.
            snapshots = went_back or session.snapshot is not None
            left = real.shape[1] - seen
            snapshots &= session.attachment.affords(session.held, session.held)
            early = max(0, left - REWRITTEN) if snapshots else (left - 1) // chunk_size * chunk_size
            start = int(unseen.any(0).byte().argmax())
            stop = seen + (0 if setting("output_hidden_states") else early)
            if start < stop:
                cache.prefill(whole[:, start:stop], unseen[:, start:stop], chunk_size)
            session.held.rows.columns.fill_(stop)
            session.snapshot = session.held.select() if snapshots else None
        return generate(inputs, generation_config, *args, **kwargs)


def _find_history(session: Session, held: Sequences, input_ids: Tensor | None, real: Tensor) -> bool:
    """Give each row a state that it continues: the cache's, else the snapshot's, else a blank one to read it again.

    Returns whether that meant going back. It also picks the winner after a beam search.
    """
    lengths = real.sum(1, keepdim=True)
    ended = session.whole and not session.interrupted
    if ended and (held.rows.seen_in(input_ids, real) & (held.rows.lengths == lengths)).any(1).all():
        raise KvpopError(
            f"The cache has seen all {real.shape[1]} tokens that generate() was given, so none is new. Pass the "
            "whole conversation with its new tokens (after cache.prefill, leave the prompt's last token for "
            "generate), or call cache.reset() to start another."
        )
    states = held if session.whole else None, None if input_ids is None else session.snapshot
    for state in filter(None, states):
        matches = state.rows.seen_in(input_ids, real) & (state.rows.lengths < lengths)
        if matches.any(1).all():
            if state is not held or len(real) != len(held) or not matches.diagonal().all():
                longest = (matches * (1 + state.rows.lengths)).argmax(1)
                session.held = state.select(longest)
                session.whole = True
            return state is not held
    if input_ids is None or not (matches := held.rows.opening_in(input_ids, real)).any(1).all():
        raise KvpopError(
            "The first tokens given to generate(), or their attention mask, are not those that the cache has seen. "
            "Pass the whole conversation, from its first prompt on, or call cache.reset() to start another."
        )
    # Of openings that match, a row's own is the longest, or the one in its own place.
    index = (matches * (1 + 2 * held.rows.opening_lengths + torch.eye(*matches.shape).to(matches))).argmax(1)
    rows = held.rows.select(index, real.device)
    rows = rows._replace(lengths=0 * rows.lengths, columns=0 * rows.columns, checksums=0 * rows.checksums)
    session.start(held.plan, rows, held.room, held.dtype)
    return True
