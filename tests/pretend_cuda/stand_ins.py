"""kvpop's CUDA kernel entry points, served by its CPU kernels."""

from functools import partial
from importlib import import_module

from torch.utils._python_dispatch import _disable_current_modes

from pretend_cuda.rules import MixedDevicesError, tensors_in
from pretend_cuda.tensor import to_device, to_host

ENTRY_POINTS = {
    "topk": ("running_topk",),
    "sparse": ("forward", "backward"),
    "future": ("future_attention",),
    "paged": ("paged_step", "paged_chunk"),
}


def replace_kernels(monkeypatch):
    for folder, names in ENTRY_POINTS.items():
        cpu = import_module(f"kvpop.kernels.{folder}.cpu")
        gpu = import_module(f"kvpop.kernels.{folder}.gpu")
        for name in names:
            monkeypatch.setattr(gpu, name, partial(launch, getattr(cpu, name)))
    for module in ("gpu", "gpu_memory"):
        monkeypatch.setattr(f"kvpop.kernels.scoring.{module}.launch", partial(launch, _interpret))


def launch(kernel, *args, **kwargs):
    """Call a CPU kernel on the data of CUDA tensors. Like Triton, it refuses any other tensor."""
    if not all(tensor.is_cuda for tensor in tensors_in((args, kwargs))):
        raise MixedDevicesError("A CUDA kernel got a tensor on the CPU.")
    with _disable_current_modes():
        return to_device(kernel(*to_host(args), **to_host(kwargs)))


def _interpret(kernel, grid, **arguments):
    """The scorers' kernels have no CPU path, so Triton's interpreter runs them."""
    kernel[grid](**arguments)
