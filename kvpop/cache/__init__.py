"""The engine: each request's whole state is one page of bytes. It knows nothing of transformers."""

from kvpop.cache.batch import Batch
from kvpop.cache.engine import Engine
from kvpop.cache.layout import Layout, Store
from kvpop.cache.pool import Pool

__all__ = ["Batch", "Engine", "Layout", "Pool", "Store"]
