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

from kvpop.errors import KvpopError
from kvpop.hf.cache import NO_ROLLBACK, FixedCache, cache_among, default_chunk_size
from kvpop.hf.conversation import Backlog
from kvpop.hf.linear import CACHE_ARGUMENTS
from kvpop.hf.patches import patched
from kvpop.hf.routing import real_tokens
from kvpop.hf.session import Session
from kvpop.hf.wrappers import check_call

_SPECULATIVE = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")
WORTH_COMPILING = 2048
"""New tokens. On a GPU transformers compiles every step unless told not to, which a short reply never pays back."""


def guarded_generation(model: PreTrainedModel) -> AbstractContextManager[None]:
    generate = model.generate

    @wraps(generate)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        _, session = cache_among(kwargs, model)
        with session.generating():
            return _generate(model, generate, *args, **kwargs)

    patches: dict[str, Any] = {"generate": guarded}
    if model.config.model_type == "phi3":
        # Phi3's own version throws the caller's cache away at its original context length.
        plain = GenerationMixin.prepare_inputs_for_generation
        patches[plain.__name__] = plain.__get__(model)
    return patched(model, patches)


class _Options:
    """The settings of one call of `generate`: its keywords, else its generation config, else the model's."""

    def __init__(self, kwargs: dict[str, Any], *configs: Any) -> None:
        self.kwargs = kwargs
        self._configs = configs

    def __getitem__(self, name: str) -> Any:
        values = (self.kwargs.get(name), *(getattr(config, name, None) for config in self._configs))
        return next((value for value in values if value is not None), None)


def _generate(
    model: PreTrainedModel,
    generate: Callable[..., Any],
    inputs: Tensor | None = None,
    generation_config: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    cache, session = cache_among(kwargs, model)
    kwargs = {name: kwargs[name] for name in kwargs.keys() - CACHE_ARGUMENTS} | cache.as_argument()
    options = _Options(kwargs, generation_config, model.generation_config)
    _refuse_unsupported(options)
    chunk_size = options["prefill_chunk_size"] or default_chunk_size(model)
    input_ids = kwargs.get("input_ids") if inputs is None else inputs
    kwargs |= _overrides(options, prompt_length=0 if input_ids is None else input_ids.shape[1])
    if input_ids is None or kwargs.get("inputs_embeds") is not None:
        # Embeddings are always the whole text, and cannot be held against what the cache has seen.
        session.forget(session.plan)
        return generate(inputs, generation_config, *args, **kwargs)

    if kwargs.get("attention_mask") is None:
        kwargs["attention_mask"] = _inferred_mask(input_ids, options)
    real = _checked_mask(kwargs["attention_mask"], input_ids).to(model.device)
    longest_reply = options["max_new_tokens"] or 1
    session.attachment.check_length(int(real.sum(1).max()) + longest_reply - 1)
    if real.shape != input_ids.shape:
        # A longer mask means that only the new tokens were given.
        session.resume_unseen(real)
        with session.one_call(None, real):
            return generate(inputs, generation_config, *args, **kwargs)

    went_back = session.resume(input_ids, real)
    with session.one_call(input_ids, real):
        _catch_up(cache, session, input_ids, real, chunk_size, went_back, options)
        output = generate(inputs, generation_config, *args, **kwargs)
    session.note_replies(getattr(output, "sequences", output), input_ids, real, _stops(options))
    return output


def _stops(options: _Options) -> list[int]:
    eos = options["eos_token_id"]
    return [] if eos is None else torch.as_tensor(eos).flatten().tolist()


def _refuse_unsupported(options: _Options) -> None:
    if any(options[name] for name in _SPECULATIVE):
        raise KvpopError(NO_ROLLBACK)
    second_passes = {
        "guidance_scale": options["guidance_scale"] not in (None, 1),
        "token_healing": options["token_healing"],
    }
    for name, is_on in second_passes.items():
        if is_on:
            raise KvpopError(
                f"{name} runs the model on a second text, in a dense cache of transformers' own. Leave it out, also "
                "of the model's generation config, or generate outside the kvpop.attach block."
            )
    check_call(
        options.kwargs | {name: options[name] for name in ("output_attentions", "cache_implementation")}
    )
    if options.kwargs.get("use_cache") is False:
        raise KvpopError("use_cache=False would bypass kvpop's cache. Leave it out.")


def _overrides(options: _Options, prompt_length: int) -> dict[str, Any]:
    # Fine-tunes often ship with use_cache off, and Gemma3 with a cache of its own. kvpop does the chunking.
    needed = {"use_cache": True, "cache_implementation": None, "prefill_chunk_size": None}
    overrides = {name: value for name, value in needed.items() if options[name] not in (None, value)}
    if options["disable_compile"] is None and options["compile_config"] is None:
        longest_reply = options["max_new_tokens"] or (options["max_length"] or 0) - prompt_length
        overrides["disable_compile"] = longest_reply < WORTH_COMPILING
    return overrides


def _inferred_mask(input_ids: Tensor, options: _Options) -> Tensor:
    """Return the mask that transformers would infer."""
    pad = options["pad_token_id"]
    if pad is None or pad in _stops(options):
        return torch.ones_like(input_ids)
    return (input_ids != pad).long()


def _checked_mask(mask: Tensor, input_ids: Tensor) -> Tensor:
    # Refuses a mask of the wrong shape before the history's check reorders the rows.
    real_tokens(mask, *input_ids.shape)
    if not mask[:, -1].all():
        raise KvpopError("A row ends in padding, so it has no token to continue from. Pad on the left.")
    return mask.bool()


def _catch_up(
    cache: FixedCache,
    session: Session,
    input_ids: Tensor,
    real: Tensor,
    chunk_size: int,
    went_back: bool,
    options: _Options,
) -> None:
    """Read the unseen tokens in chunks, up to the last, which transformers feeds in one call."""
    sequences = session.sequences
    assert sequences is not None
    backlog = Backlog.of(real, sequences.rows.lengths)
    # Only a conversation that has gone back once pays for a snapshot.
    take_snapshot = went_back or session.snapshot is not None
    if options["output_hidden_states"]:
        # These must all come from transformers' own call.
        stop = backlog.cached_end
    elif take_snapshot:
        stop = backlog.before_template_tail()
    else:
        stop = backlog.before_last_chunk(chunk_size)
    if backlog.start < stop:
        columns = slice(backlog.start, stop)
        cache.prefill(input_ids[:, columns], backlog.unseen[:, columns], chunk_size)
    session.hand_over(stop, take_snapshot)
