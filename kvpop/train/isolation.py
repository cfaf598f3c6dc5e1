"""Training inside another program, whose own state neither reaches the run nor is changed by it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import transformers

from kvpop.randomness import own_random_numbers

# What seeding, `deterministic` and logging set. The variables of ranks stay, since their processes live on.
_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "CUBLAS_WORKSPACE_CONFIG", "WANDB_MODE")


@contextmanager
def isolated() -> Iterator[None]:
    """Switch gradients on. On exit, put back the random numbers, environment and flags that a run sets."""
    with own_random_numbers(), torch.inference_mode(False), torch.enable_grad(), ExitStack() as undo:
        for name in _VARIABLES:
            undo.callback(_set_variable, name, os.environ.get(name))
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        deterministic = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(torch.use_deterministic_algorithms, deterministic, warn_only=warn_only)
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            undo.callback(transformers.logging.enable_progress_bar)
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
