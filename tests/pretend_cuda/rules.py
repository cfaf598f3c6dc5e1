"""What CUDA refuses, which is tensors of two devices in one operator, and when it makes the host wait."""

from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
COPIES = {aten.copy_, aten._to_copy}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs a value from the device, to return it or to size the result.
READS_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_syncs_allowed = ContextVar("syncs_allowed", default=True)
_noted = ContextVar("noted_syncs", default=None)


class MixedDevicesError(RuntimeError):
    """An operator or a kernel got tensors of both the CPU and the GPU."""


class HostSyncError(RuntimeError):
    """The host would wait for the GPU, inside `no_host_sync`."""


@contextmanager
def no_host_sync():
    """As `torch.cuda.set_sync_debug_mode("error")` on a real GPU."""
    token = _syncs_allowed.set(False)
    try:
        yield
    finally:
        _syncs_allowed.reset(token)


@contextmanager
def noting_syncs():
    """Yields a list that gets the cause of each."""
    causes = []
    token = _noted.set(causes)
    try:
        yield causes
    finally:
        _noted.reset(token)


def note_sync(cause):
    if (causes := _noted.get()) is not None:
        causes.append(cause)
    if not _syncs_allowed.get():
        raise HostSyncError(f"{cause} makes the host wait for the GPU.")


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def check(operator, args, kwargs):
    """Raise if a call that involves the GPU mixes devices, or syncs where it must not."""
    if _mixes_devices(operator, args, kwargs):
        devices = [str(tensor.device) for tensor in tensors_in((args, kwargs))]
        raise MixedDevicesError(f"{operator} got tensors on {', '.join(devices)}.")
    if _syncs(operator, args, kwargs):
        note_sync(operator)


def _mixes_devices(operator, args, kwargs):
    tensors = tensors_in((args, kwargs))
    if operator.overloadpacket in COPIES or not any(tensor.is_cuda for tensor in tensors):
        return False
    if operator.overloadpacket in INDEXING:
        # The indices into a CUDA tensor may be on the CPU.
        indexed, _, *values = args
        return not indexed.is_cuda or any(not tensor.is_cuda and tensor.ndim for tensor in tensors_in(values))
    written = tensors_in(kwargs.get("out", args[0])) if operator._schema.is_mutable else []
    # A CPU tensor with no dimensions may stand for a number, unless it is written to.
    operands = [tensor for tensor in tensors if tensor.ndim]
    return not all(tensor.is_cuda for tensor in (*written, *operands))


def _syncs(operator, args, kwargs):
    if operator.overloadpacket is aten._to_copy:
        source = args[0].device
        target = kwargs.get("device") or source
        return source.type != target.type and not kwargs.get("non_blocking")
    if operator.overloadpacket is aten.copy_:
        target, source, *non_blocking = args
        return source.is_cuda != target.is_cuda and not any(non_blocking)
    if operator.overloadpacket in INDEXING:
        return any(not index.is_cuda or index.dtype == torch.bool for index in tensors_in(args[1]))
    return kwargs.get("output_size") is None and not READS_BACK.isdisjoint(operator.tags)
