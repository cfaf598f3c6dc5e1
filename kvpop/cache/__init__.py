"""The engine: each request's whole state is one page of bytes. It knows nothing of transformers."""

from kvpop.cache.batch import Batch
from kvpop.cache.build import build_engine, page_spec, slot_bytes
from kvpop.cache.engine import Engine, Observer
from kvpop.cache.pool import Pool

__all__ = ["Batch", "Engine", "Observer", "Pool", "build_engine", "page_spec", "slot_bytes"]
