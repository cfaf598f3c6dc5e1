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
            kernel = getattr(cpu, name)
            if folder == "paged":
                kernel = partial(_write_through_fp32, kernel)
            monkeypatch.setattr(gpu, name, partial(launch, kernel))


def launch(kernel, *args, **kwargs):
    """Call a CPU kernel on the data of CUDA tensors. Like Triton, it refuses any other tensor."""
    if not all(tensor.is_cuda for tensor in tensors_in((args, kwargs))):
        raise MixedDevicesError("A CUDA kernel got a tensor on the CPU.")
    with _disable_current_modes():
        return to_device(kernel(*to_host(args), **to_host(kwargs)))


def _write_through_fp32(kernel, layer, requests, query, keys, values, out, *args, **kwargs):
    """On CUDA `out` has the query's dtype, and the CPU's kernels write only fp32."""
    wide = out.float()
    result = kernel(layer, requests, query, keys, values, wide, *args, **kwargs)
    out.copy_(wide)
    return result
