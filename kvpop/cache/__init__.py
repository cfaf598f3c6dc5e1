"""The fixed-size cache, apart from transformers."""

from torch import Tensor

from kvpop.cache.call import Call
from kvpop.cache.chunk import Chunk
from kvpop.cache.growing import GrowingChunk
from kvpop.cache.rounds import RoundsChunk
from kvpop.cache.state import CacheState
from kvpop.cache.step import Step

__all__ = ["CacheState", "begin_call"]

_CHUNKS: dict[str, type[Chunk]] = {"ranked": Chunk, "rounds": RoundsChunk, "gated": GrowingChunk}


def begin_call(
    state: CacheState, width: int, real: Tensor | None, input_ids: Tensor | None, decoding: bool
) -> Call:
    """Only ranked eviction frees exactly one slot a token, which is what makes a static step possible."""
    if decoding and state.policy.eviction == "ranked":
        return Step(state, real, input_ids)
    return _CHUNKS[state.policy.eviction](state, width, real, input_ids)
