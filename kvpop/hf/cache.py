"""The cache that `kvpop.attach` hands out."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, CacheLayerMixin

from kvpop.cache import CacheState, begin_call
from kvpop.cache.slots import ABSENT
from kvpop.cache.storage import load_state, save_state
from kvpop.errors import KvpopError
from kvpop.hf.models import rope_limit
from kvpop.hf.routing import real_tokens, routing_arguments

# transformers 5.27 renamed the argument, and still accepts the old name.
CACHE_ARGUMENTS = ("cache", "past_key_values")
_NOT_ITS_MODEL = "This cache works only with its own model, inside its kvpop.attach block."
NO_ROLLBACK = (
    "Assisted and prompt-lookup decoding take tokens back, and an evicted token cannot return. "
    "Generate without assistant_model and prompt_lookup_num_tokens."
)


class _PassThrough(CacheLayerMixin):
    """Hands new keys and values on to attention, which is where kvpop stores and evicts."""

    supports_early_init = False

    def __init__(self, state: CacheState, is_compileable: bool) -> None:
        super().__init__()
        self._state, self.is_compileable = state, is_compileable

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        pass

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length, 0

    def get_seq_length(self) -> int:
        return self._state.columns

    def get_max_length(self) -> int:
        return -1


class FixedCache(Cache):
    """A KV cache of fixed size. Pass it to the attached model as `past_key_values`."""

    def __init__(self, model: PreTrainedModel, state: CacheState, origin: dict[str, str]) -> None:
        self._model, self._state, self._origin = model, state, origin
        # Shared with copies, and cleared when the block ends.
        self._attachment = SimpleNamespace(open=True)
        self._rope_limit = rope_limit(model.config)
        self._chunk_size = 1024 if model.device.type == "cpu" else 4096
        self._prompt_columns = 0
        self._rows_may_multiply = False
        self._argument = cache_argument(model)
        static = self._rope_limit is None and state.policy.eviction == "ranked"
        super().__init__(layers=[_PassThrough(state, static) for _ in state.rules])

    def __deepcopy__(self, memo: dict[int, Any]) -> "FixedCache":
        twin = FixedCache(self._model, self._state.clone(), self._origin)
        twin._attachment = self._attachment
        return twin

    @property
    def nbytes(self) -> int:
        """Bytes of all per-sequence state: keys, values, bookkeeping and the scorers' memory."""
        return sum(tensor.nbytes for tensor in self._state.tensors().values())

    @property
    def peak_slots(self) -> list[int]:
        """For each sequence, the most tokens that any KV head has held."""
        return self._state.peak_slots().tolist()

    def positions(self, layer: int) -> Tensor:
        """The position of the token in each slot, `[batch, kv_heads, slots]`, in no order; -1 where empty."""
        state = self._state
        if not state.layers:
            return torch.full((0, state.shape.kv_heads, state.rules[layer].capacity), -1)
        positions = state.layers[layer].positions
        return positions.masked_fill(positions == ABSENT, -1).long()

    def reset(self) -> None:
        """Forget everything. The next call may have any batch size."""
        self._state.reset()

    def prefill(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, chunk_size: int | None = None
    ) -> Tensor:
        """Feed new tokens `[batch, tokens]` in chunks, as one call. Returns the last logits, `[batch, vocab]`."""
        chunk_size = self._chunk_size if chunk_size is None else chunk_size
        if input_ids.ndim != 2 or input_ids.shape[1] == 0 or chunk_size < 1:
            raise KvpopError(
                "prefill takes input_ids of [batch, tokens] with at least one token, and a positive chunk_size; "
                f"got {list(input_ids.shape)} and {chunk_size}."
            )
        real = real_tokens(attention_mask, *input_ids.shape)
        with self._one_call(input_ids.shape[1], real):
            return self._feed(input_ids, real, chunk_size)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything to one safetensors file."""
        self._check_whole()
        save_state(self._state, Path(path), self._origin)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Continue from a file that `save` wrote with the same model, policy and budget."""
        devices = [next(layer.parameters()).device for layer in self._model.get_decoder().layers]
        load_state(self._state, Path(path), self._origin, devices)

    def as_argument(self) -> dict[str, "FixedCache"]:
        """This cache as a keyword argument, under the name that the installed transformers prefers."""
        return {self._argument: self}

    # What transformers calls.

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self._state.in_call:
            raise KvpopError(_NOT_ITS_MODEL)
        return key_states, value_states

    def get_query_offset(self, layer_idx: int = 0) -> int:
        # Only masks use it, and ours need none; the true count would make the host wait for the device.
        return 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._state.select_rows(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._state.select_rows(torch.arange(self._state.batch)[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._state.select_rows(torch.arange(self._state.batch).repeat_interleave(repeats))

    def crop(self, *_: Any) -> None:
        raise KvpopError(NO_ROLLBACK)

    # What kvpop.attach calls.

    @contextmanager
    def _one_call(self, width: int, real: Tensor | None, rows_may_multiply: bool = False) -> Iterator[None]:
        """Count the next `width` columns as one call, however they are chunked."""
        if not self._state.batch:
            longest = width if real is None else int(real.sum(1).max())
            self._state.make_room(self._state.budget.protected(longest))
            self._prompt_columns = width
        self._rows_may_multiply = rows_may_multiply
        try:
            yield
        finally:
            self._prompt_columns, self._rows_may_multiply = 0, False

    def _feed(self, input_ids: Tensor, real: Tensor | None, chunk_size: int) -> Tensor:
        device = self._model.device
        for start in range(0, input_ids.shape[1], chunk_size):
            columns = slice(start, start + chunk_size)
            logits = self._model(
                input_ids=input_ids[:, columns].to(device),
                attention_mask=None if real is None else real[:, columns].to(device),
                logits_to_keep=1,
                **self.as_argument(),
            ).logits
        return logits[:, -1]

    def _route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Check a call of the decoder, and send its layers' attention through this cache."""
        input_ids = args[0] if args else kwargs.get("input_ids")
        inputs = kwargs["inputs_embeds"] if input_ids is None else input_ids
        batch, width = inputs.shape[:2]
        real = real_tokens(kwargs.get("attention_mask"), batch, width)
        state = self._state
        self._check_rows(batch, width)
        in_prompt = not state.batch or self._prompt_columns > 0
        decoding = width == 1 and not in_prompt
        position_ids = self._position_ids(kwargs.get("position_ids"), real, inputs, decoding)
        if in_prompt:
            self._extend_prompt(real, inputs)
        call = begin_call(state, width, real, kwargs.get("kvpop_input_ids", input_ids), decoding)
        state.in_call = True
        return args, {**kwargs, **routing_arguments(call, position_ids)}

    def _check_whole(self) -> None:
        if self._state.in_call:
            raise KvpopError("An earlier call stopped half-way through the layers. Call cache.reset().")

    def _check_length(self, length: int) -> None:
        if self._rope_limit is not None and length > self._rope_limit:
            raise KvpopError(
                f"This model changes its RoPE frequencies after {self._rope_limit} tokens, and cached keys cannot "
                "follow. Stay below that length, or load it with fixed frequencies (for longrope, set "
                "rope_parameters['short_factor'] to its 'long_factor')."
            )

    def _check_rows(self, batch: int, width: int) -> None:
        held = self._state.batch
        self._check_whole()
        if width == 0:
            raise KvpopError("The model was called with no tokens. Pass at least one.")
        if held not in (0, batch):
            if not self._rows_may_multiply or batch % held:
                raise KvpopError(
                    f"The cache holds {held} sequences and this call has {batch}. "
                    "Call cache.reset() before a new batch."
                )
            self.batch_repeat_interleave(batch // held)

    def _position_ids(
        self, given: Tensor | None, real: Tensor | None, inputs: Tensor, decoding: bool
    ) -> Tensor:
        """Positions count each row's real tokens, unless the caller gives its own."""
        seen = self._state.rows.lengths[:, None] if self._state.batch else 0
        counted = (
            torch.ones(inputs.shape[:2], dtype=torch.bool, device=inputs.device) if real is None else real
        )
        expected = (counted.cumsum(1) + (seen - 1)).clamp(min=0)
        positions = expected if given is None else given
        may_read = not decoding or (inputs.device.type == "cpu" and not torch.compiler.is_compiling())
        if may_read and self._state.batch and bool(((positions < expected) & counted).any()):
            raise KvpopError(
                f"This call feeds positions that the cache has already seen (it has {self._state.columns} tokens). "
                "Feed only the new tokens, or call cache.reset() to start again."
            )
        if self._rope_limit is not None:
            self._check_length(int(positions.max()) + 1)
        return positions

    def _extend_prompt(self, real: Tensor | None, inputs: Tensor) -> None:
        state, (batch, width) = self._state, inputs.shape[:2]
        lengths = torch.full((batch,), width) if real is None else real.sum(1).cpu()
        if state.batch:
            lengths = lengths + state.rows.lengths.cpu()
        protected = [state.budget.protected(length) for length in lengths.tolist()]
        if not state.batch:
            if not self._prompt_columns:
                state.make_room(max(protected))
            state.start(batch, inputs.device)
        state.rows.protected.copy_(torch.tensor(protected))
        self._prompt_columns = max(0, self._prompt_columns - width)


def cache_argument(model: PreTrainedModel) -> str:
    """The name under which the installed transformers prefers to be given a cache."""
    parameters = inspect.signature(model.forward).parameters
    return next(name for name in CACHE_ARGUMENTS if name in parameters)


def cache_among(kwargs: dict[str, Any], model: PreTrainedModel) -> FixedCache:
    """The cache in the keyword arguments of a call to an attached `model`."""
    cache = next((kwargs[name] for name in CACHE_ARGUMENTS if isinstance(kwargs.get(name), FixedCache)), None)
    if cache is None:
        raise KvpopError(
            "The model was called inside kvpop.attach without its cache. "
            "Pass past_key_values=cache, or call the model after the block."
        )
    if cache._model is not model or not cache._attachment.open:
        raise KvpopError(_NOT_ITS_MODEL)
    return cache
