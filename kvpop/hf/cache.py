"""The cache that `kvpop.attach` hands out."""

import inspect
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, CacheLayerMixin

from kvpop.cache.storage import SavedCache, save_sequences
from kvpop.errors import KvpopError
from kvpop.hf.linear import CACHE_ARGUMENTS
from kvpop.hf.routing import real_tokens
from kvpop.hf.session import Session, State
from kvpop.kernels import EMPTY

_NOT_ITS_MODEL = "This cache works only with its own model, inside its kvpop.attach block."
NO_ROLLBACK = (
    "Assisted and prompt-lookup decoding take tokens back, and an evicted token cannot return. "
    "Generate without assistant_model, prompt_lookup_num_tokens and use_mtp."
)


class _PassThrough(CacheLayerMixin):
    """Hands new keys and values on to attention, which is where kvpop stores and evicts."""

    supports_early_init = False

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        attachment = session.attachment
        static = attachment.plan.policy.eviction.steady and attachment.plan.shape.linear is None
        self.is_compileable = static and attachment.rope_limit is None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        pass

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.session.state is not State.WRITING:
            raise KvpopError(_NOT_ITS_MODEL)
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length, 0

    def get_seq_length(self) -> int:
        return self.session.columns

    def get_max_length(self) -> int:
        return -1


class FixedCache(Cache):
    """A KV cache of fixed size. Pass it to the attached model as `past_key_values`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._attachment = session.attachment
        self._argument = cache_argument(session.attachment.model)
        super().__init__(layers=[_PassThrough(session) for _ in session.attachment.plan.devices])

    @property
    def nbytes(self) -> int:
        """Bytes that its requests take: keys, values, bookkeeping, the scorers' memory, and a snapshot in memory."""
        return sum(each.nbytes for each in (self._session.sequences, self._session.snapshot) if each)

    @property
    def peak_slots(self) -> list[int]:
        """For each request, the most tokens that any KV head has held."""
        return self._session.sequences.peak_slots().tolist() if self._session.sequences else []

    def positions(self, layer: int) -> Tensor:
        """The position of the token in each slot, `[batch, kv_heads, slots]`, in no order; -1 where empty."""
        sequences = self._session.sequences
        plan = self._session.plan
        if not sequences:
            kv_heads = plan.shape.heads[layer].kv_heads
            return torch.full((0, kv_heads, plan.budget.rules(plan.shape)[layer].capacity), EMPTY)
        heads = [head.T for head in sequences.heads("positions", range(len(self))[layer])]
        positions = pad_sequence(heads, padding_value=EMPTY).permute(2, 1, 0).long().contiguous()
        ages = sequences.rows.lengths.to(positions.device)[:, None, None] - positions
        return positions.where(ages <= (plan.shape.sliding_windows[layer] or torch.inf), EMPTY)

    def reset(self) -> None:
        """Forget everything. The next call may have any batch size; one of the same size reuses the memory."""
        self._session.reset()

    def fork(self) -> "FixedCache":
        """A second cache that has seen the same tokens, and goes on independently of this one."""
        return FixedCache(self._session.fork())

    def __deepcopy__(self, memo: dict[int, Any]) -> "FixedCache":
        return self.fork()

    def prefill(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, chunk_size: int | None = None
    ) -> Tensor:
        """Feed new tokens `[b, T]` in chunks, as one call. Returns each row's last logits, `[b, vocab]`."""
        model = self._attachment.model
        session = self._session
        chunk_size = default_chunk_size(model) if chunk_size is None else chunk_size
        if input_ids.ndim != 2 or input_ids.shape[1] == 0 or chunk_size < 1:
            raise KvpopError(
                "prefill takes input_ids of [batch, tokens] with at least one token, and a positive chunk_size; "
                f"got {list(input_ids.shape)} and {chunk_size}."
            )
        real = real_tokens(attention_mask, *input_ids.shape)
        real = (torch.ones_like(input_ids, dtype=torch.bool) if real is None else real).to(model.device)
        last = real.cumsum(1).argmax(1)
        logits = None
        with session.alone(), session.one_call(input_ids, real):
            for start in range(0, input_ids.shape[1], chunk_size):
                ids, mask = (each[:, start : start + chunk_size] for each in (input_ids, real))
                columns, own = (last - start).clamp(0, ids.shape[1] - 1).unique(return_inverse=True)
                arguments = {"attention_mask": mask, "logits_to_keep": columns, **self.as_argument()}
                found = model(input_ids=ids.to(model.device), **arguments).logits[range(len(own)), own.cpu()]
                ended = (last < start).to(found.device)[:, None]
                logits = found if logits is None else logits.where(ended, found)
        assert logits is not None
        return logits

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that it holds to one safetensors file."""
        session = self._session
        with session.alone():
            session.check_whole()
            plan = session.sequences.plan if session.sequences else session.plan
            save_sequences(
                session.sequences, Path(path).expanduser(), plan, self._attachment.exact_identity(plan)
            )

    def load(self, path: str | os.PathLike[str]) -> None:
        """Continue from a file that `save` wrote with the same model and policy.

        Each setting that `attach` was not given comes from the file, until the next `reset`.
        """
        saved = SavedCache(Path(path).expanduser())
        with self._session.alone():
            plan = self._attachment.with_current_adapter(self._attachment.plan_for(saved))
            self._session.replace(saved.sequences(plan, self._attachment.exact_identity(plan)), plan)

    def as_argument(self) -> dict[str, "FixedCache"]:
        """This cache as a keyword argument, under the name that the installed transformers prefers."""
        return {self._argument: self}

    # What transformers calls.

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        # Not by the layer's index, which in a hybrid also counts the linear ones.
        return self.layers[0].update(key_states, value_states)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        # Only masks use it, and ours need none; the true count would make the host wait for the device.
        return 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._session.reorder(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(torch.arange(len(self._session.sequences or ()))[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self._session.sequences or ())).repeat_interleave(repeats))

    def crop(self, *_: Any) -> None:
        raise KvpopError(NO_ROLLBACK)


def default_chunk_size(model: PreTrainedModel) -> int:
    return 1024 if model.device.type == "cpu" else 4096


def cache_argument(model: PreTrainedModel) -> str:
    """The name under which the installed transformers prefers to be given a cache."""
    parameters = inspect.signature(model.forward).parameters
    return next(name for name in CACHE_ARGUMENTS if name in parameters)


def cache_among(kwargs: dict[str, Any], model: PreTrainedModel) -> tuple[FixedCache, Session]:
    """The cache in the keyword arguments of a call to an attached `model`, and its session."""
    cache = next((kwargs[name] for name in CACHE_ARGUMENTS if isinstance(kwargs.get(name), FixedCache)), None)
    if cache is None:
        raise KvpopError(
            "The model was called inside kvpop.attach without its cache. "
            "Pass past_key_values=cache, or call the model after the block."
        )
    if cache._attachment.model is not model or not cache._attachment.open:
        raise KvpopError(_NOT_ITS_MODEL)
    return cache, cache._session
