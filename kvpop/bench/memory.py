"""The peak memory of a piece of work, above what was held before it."""

import ctypes
import gc
import os
import re
from collections.abc import Callable
from pathlib import Path

import torch

from kvpop.errors import KvpopError

_PEAK_RESET = Path("/proc/self/clear_refs")


def check_measurable(device: torch.device) -> None:
    if device.type == "cpu" and not os.access(_PEAK_RESET, os.W_OK):
        raise KvpopError(
            f"Peak memory on a CPU needs Linux's {_PEAK_RESET}. Name the other measurements with --only."
        )


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Run `work` and measure its peak: the allocator's on CUDA, and the resident set's on the CPU."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    # glibc keeps freed pages resident, and the work could reuse them unseen.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
    _PEAK_RESET.write_text("5")
    before = _resident_peak()
    work()
    return max(0, _resident_peak() - before)


def _resident_peak() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
