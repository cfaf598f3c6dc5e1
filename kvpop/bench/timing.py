"""Times rivals in turn, so that a machine whose speed drifts treats them alike."""

from collections.abc import Callable, Mapping
from time import perf_counter

import torch

from kvpop.bench.results import Cost, Figure


def interleaved(
    rivals: Mapping[str, Callable[[], object]],
    device: torch.device,
    *,
    rounds: int,
    calls: int,
    warm_up: int,
    costs: Mapping[str, Cost] | None = None,
) -> dict[str, Figure]:
    """Measure each rival's seconds a call: one sample a round, which is the mean of `calls` calls."""
    for rival in rivals.values():
        for _ in range(warm_up):
            rival()
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    order = list(rivals)
    for _ in range(rounds):
        for name in order:
            start = _clock(device)
            for _ in range(calls):
                rivals[name]()
            samples[name].append((_clock(device) - start) / calls)
        # No rival always runs earlier than another.
        order.reverse()
    return {name: Figure(name, "seconds", own, (costs or {}).get(name)) for name, own in samples.items()}


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return perf_counter()
