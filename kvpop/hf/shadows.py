"""Methods that one model instance has only while kvpop is attached."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def shadowed(module: nn.Module, methods: dict[str, Callable[..., Any]]) -> Iterator[None]:
    earlier = {name: vars(module)[name] for name in methods if name in vars(module)}
    vars(module).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(module)[name]
        vars(module).update(earlier)


def without_gradients(module: nn.Module) -> AbstractContextManager[None]:
    """None flows through the cache's attention, so those of the other weights would be wrong."""
    return shadowed(module, {"forward": torch.no_grad()(module.forward)})
