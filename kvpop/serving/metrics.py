"""kvpop's lines in vLLM's `/metrics`."""

import sys
from collections.abc import Iterator
from functools import cache
from importlib.metadata import Distribution, DistributionFinder
from typing import Any

from prometheus_client import Counter, Gauge
from vllm.v1.metrics.loggers import AggregateStatLoggerBase

from kvpop.serving.ledger import Counts

_PREFIX = "kvpop:"


def attach_counts(stats: Any, counts: Counts, page_bytes: int) -> None:
    """Send them from the scheduler's process with vLLM's statistics, of which only this field takes other names."""
    values = counts._asdict() | {"page_bytes": page_bytes}
    stats.waiting_lora_adapters |= {_PREFIX + name: value for name, value in values.items()}


class PageMetrics(AggregateStatLoggerBase):
    """vLLM makes one in its front end, and shows it each step's statistics before its own loggers."""

    def __init__(self, vllm_config: Any, engine_indexes: list[int]) -> None:
        self._model = vllm_config.model_config.served_model_name
        self._totals: dict[tuple[int, str], int] = {}
        # vLLM's own logger, which is made next, unregisters only names that start with "vllm:".
        self._metrics = _metrics()

    def record(
        self, scheduler_stats: Any, iteration_stats: Any, mm_cache_stats: Any = None, engine_idx: int = 0
    ) -> None:
        carried = scheduler_stats.waiting_lora_adapters if scheduler_stats else {}
        values = {name.removeprefix(_PREFIX): carried.pop(name) for name in list(carried) if name in _CARRIED}
        if not values:
            return
        labels = (self._model, engine_idx)
        pages, page_bytes, tokens = self._metrics
        for state in ("in_use", "idle", "free"):
            pages.labels(*labels, state).set(values[state])
        page_bytes.labels(*labels).set(values["page_bytes"])
        for kind in ("read", "new"):
            tokens.labels(*labels, kind).inc(values[kind] - self._totals.get((engine_idx, kind), 0))
            self._totals[engine_idx, kind] = values[kind]

    def log_engine_initialized(self) -> None:
        """The scheduler has said how many pages there are."""


_CARRIED = {_PREFIX + name for name in (*Counts._fields, "page_bytes")}


@cache
def _metrics() -> tuple[Gauge, Gauge, Counter]:
    """Prometheus takes each name once in a process."""
    labels = ["model_name", "engine"]
    latest: dict[str, Any] = {"multiprocess_mode": "mostrecent"}
    return (
        Gauge(
            "kvpop:pages",
            "Pages in use, idle with a text to go on from, or free.",
            [*labels, "state"],
            **latest,
        ),
        Gauge("kvpop:request_bytes", "The bytes of one request, on all ranks.", labels, **latest),
        Counter("kvpop:prompt_tokens", "Prompt tokens that were read, and that were new.", [*labels, "kind"]),
    )


def announce() -> None:
    """Make vLLM find `PageMetrics` in this process.

    An entry point of the package would reach every model in the environment, and bar them from vLLM's Rust front end.
    """
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.append(_Finder())


class _Plugin(Distribution):
    def read_text(self, filename: str) -> str | None:
        return {
            "METADATA": "Name: kvpop-metrics\nVersion: 0\n",
            "entry_points.txt": f"[vllm.stat_logger_plugins]\nkvpop = {__name__}:{PageMetrics.__name__}\n",
        }.get(filename)

    def locate_file(self, path: Any) -> Any:
        return path


class _Finder(DistributionFinder):
    def find_spec(self, *_: Any, **__: Any) -> None:
        """It has no modules."""

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        if context is None or context.name is None:
            yield _Plugin()
