"""Keeping a workflow's seeds and draws apart from those of the program that calls it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def own_random_numbers() -> Iterator[None]:
    """Put the generators of Python, NumPy and torch back as they were, on exit. It also decorates a function."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # Asking a GPU for its state starts CUDA, after which a notebook could not fork the ranks of a run.
    cuda_has_started = torch.cuda.is_initialized()
    devices = range(torch.cuda.device_count() if cuda_has_started else 0)
    try:
        # `torch.manual_seed` seeds every device, so every device is put back.
        with torch.random.fork_rng(devices=devices, device_type="cuda"):
            yield
    finally:
        if not cuda_has_started:
            # No GPU had drawn anything, so the caller's seed was all of their state.
            torch.cuda.manual_seed_all(torch.initial_seed())
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def seed_generators(seed: int) -> None:
    """Seed the generators of Python, NumPy and torch, any of which a user's policy may draw from."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
