"""The cache that `kvpop.attach` hands out."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, CacheLayerMixin

from kvpop.cache import CacheState, Chunk, Step
from kvpop.errors import KvpopError
from kvpop.hf.models import rope_limit
from kvpop.hf.routing import real_tokens, routing_arguments

# transformers 5.27 renamed the argument, and still accepts the old name.
CACHE_ARGUMENTS = ("cache", "past_key_values")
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

    def __init__(self, model: PreTrainedModel, state: CacheState) -> None:
        self._model, self._state = model, state
        self._rope_limit = rope_limit(model.config)
        self._prompt_columns = 0
        self._rows_may_multiply = False
        self._admitted = False
        self._argument = next(
            name for name in CACHE_ARGUMENTS if name in inspect.signature(model.forward).parameters
        )
        super().__init__(layers=[_PassThrough(state, self._rope_limit is None) for _ in state.rules])

    @property
    def nbytes(self) -> int:
        """Bytes of all per-sequence state: keys, values, bookkeeping and the scorers' memory."""
        return sum(tensor.nbytes for tensor in self._state.tensors().values())

    def positions(self, layer: int) -> Tensor:
        """The position of the token in each slot, `[batch, kv_heads, slots]`, in no order; -1 where empty."""
        state = self._state
        if not state.layers:
            return torch.full((0, state.shape.kv_heads, state.rules[layer].capacity), -1)
        return state.layers[layer].positions.long()

    def reset(self) -> None:
        """Forget everything. The next call may have any batch size."""
        self._state.reset()

    @torch.no_grad()
    def prefill(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, chunk_size: int = 512
    ) -> Tensor:
        """Feed new tokens `[batch, tokens]` in chunks, as one call. Returns the last logits, `[batch, vocab]`."""
        if input_ids.ndim != 2 or input_ids.shape[1] == 0 or chunk_size < 1:
            raise KvpopError(
                "prefill takes input_ids of [batch, tokens] with at least one token, and a positive chunk_size; "
                f"got {list(input_ids.shape)} and {chunk_size}."
            )
        width, device = input_ids.shape[1], self._model.device
        real = real_tokens(attention_mask, width)
        with self._one_call(width, real):
            for start in range(0, width, chunk_size):
                columns = slice(start, start + chunk_size)
                logits = self._model(
                    input_ids=input_ids[:, columns].to(device),
                    attention_mask=None if real is None else real[:, columns].to(device),
                    logits_to_keep=1,
                    **self.as_argument(),
                ).logits
        return logits[:, -1]

    def as_argument(self) -> dict[str, "FixedCache"]:
        """This cache as a keyword argument, under the name that the installed transformers prefers."""
        return {self._argument: self}

    # What transformers calls.

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self._admitted:
            raise KvpopError("This cache works only with its own model, inside its kvpop.attach block.")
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
            self._state.budget.protected(width if real is None else int(real.sum(1).max()))
            self._prompt_columns = width
        self._rows_may_multiply = rows_may_multiply
        try:
            yield
        finally:
            self._prompt_columns, self._rows_may_multiply = 0, False

    def _before_decoder(
        self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A forward pre-hook: checks the call, and routes the layers' attention through this cache."""
        if not any(kwargs.get(name) is self for name in CACHE_ARGUMENTS):
            raise KvpopError(
                "The model was called inside kvpop.attach without its cache. "
                "Pass past_key_values=cache, or call the model after the block."
            )
        input_ids = args[0] if args else kwargs.get("input_ids")
        inputs = kwargs["inputs_embeds"] if input_ids is None else input_ids
        batch, width = inputs.shape[:2]
        real = real_tokens(kwargs.get("attention_mask"), width)
        state = self._state
        self._check_rows(batch, width)
        in_prompt = not state.batch or self._prompt_columns > 0
        decoding = width == 1 and not in_prompt
        position_ids = self._position_ids(kwargs.get("position_ids"), real, inputs, decoding)
        if in_prompt:
            self._extend_prompt(real, inputs)
        call = Step(state, real, input_ids) if decoding else Chunk(state, width, real, input_ids)
        self._admitted = True
        return args, {**kwargs, **routing_arguments(call, position_ids)}

    def _after_decoder(self, *_: Any) -> None:
        self._admitted = False

    def _check_rows(self, batch: int, width: int) -> None:
        held = self._state.batch
        if self._state.mid_call:
            raise KvpopError("An earlier call stopped half-way through the layers. Call cache.reset().")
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
        if self._rope_limit is not None and int(positions.max()) >= self._rope_limit:
            raise KvpopError(
                f"This model changes its RoPE frequencies after {self._rope_limit} tokens, and cached keys cannot "
                "follow. Stay below that length, or load it with fixed frequencies (for longrope, set "
                "rope_parameters['short_factor'] to its 'long_factor')."
            )
        return positions

    def _extend_prompt(self, real: Tensor | None, inputs: Tensor) -> None:
        state, (batch, width) = self._state, inputs.shape[:2]
        lengths = torch.full((batch,), width) if real is None else real.sum(1).cpu()
        if state.batch:
            lengths = lengths + state.rows.lengths.cpu()
        protected = [state.budget.protected(length) for length in lengths.tolist()]
        if not state.batch:
            state.start(batch, inputs.device)
        state.rows.protected.copy_(torch.tensor(protected))
        self._prompt_columns = max(0, self._prompt_columns - width)
