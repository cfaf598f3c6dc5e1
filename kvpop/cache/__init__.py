"""The fixed-size cache, apart from transformers."""

from kvpop.cache.calls import Chunk, Step
from kvpop.cache.state import CacheState

__all__ = ["CacheState", "Chunk", "Step"]
