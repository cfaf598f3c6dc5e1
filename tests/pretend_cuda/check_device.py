"""The pretend device catches what a GPU would, and lets through what a GPU allows."""

from typing import NamedTuple

import pytest
import torch

from pretend_cuda.machine import pretend_gpu
from pretend_cuda.rules import HostSyncError, MixedDevicesError, no_host_sync
from pretend_cuda.stand_ins import launch

MIXING = {
    "add": lambda gpu, cpu: gpu + cpu,
    "matmul": lambda gpu, cpu: gpu @ cpu,
    "cat": lambda gpu, cpu: torch.cat([gpu, cpu]),
    "index into the CPU": lambda gpu, cpu: cpu[gpu.long()],
    "values from the CPU": lambda gpu, cpu: gpu.index_put_((gpu.long(),), cpu),
    "write to a CPU scalar": lambda gpu, cpu: cpu.sum().add_(gpu.sum()),
    "kernel": lambda gpu, cpu: launch(torch.add, gpu, cpu),
}
SYNCING = {
    "item": lambda gpu, cpu: gpu.sum().item(),
    "branch": lambda gpu, cpu: bool(gpu.any()),
    "tolist": lambda gpu, cpu: gpu.tolist(),
    "to the host": lambda gpu, cpu: gpu.cpu(),
    "to the device": lambda gpu, cpu: cpu.cuda(),
    "copy": lambda gpu, cpu: gpu.copy_(cpu),
    "from a list": lambda gpu, cpu: torch.tensor([1, 2], device="cuda"),
    "nonzero": lambda gpu, cpu: gpu.nonzero(),
    "mask": lambda gpu, cpu: gpu[gpu > 1],
    "index by a list": lambda gpu, cpu: gpu[[0, 2]],
    "synchronize": lambda gpu, cpu: torch.cuda.synchronize(),
}


@pytest.fixture(params=[False, True], ids=["autograd", "inference mode"])
def operands(request):
    with pretend_gpu(), torch.inference_mode(request.param):
        yield torch.arange(4.0, device="cuda"), torch.arange(4.0)


@pytest.mark.parametrize("name", MIXING)
def test_mixed_devices_are_caught(name, operands):
    with pytest.raises(MixedDevicesError):
        MIXING[name](*operands)


@pytest.mark.parametrize("name", SYNCING)
def test_a_sync_is_caught_where_it_is_forbidden(name, operands):
    SYNCING[name](*operands)
    with no_host_sync(), pytest.raises(HostSyncError):
        SYNCING[name](*operands)


def test_work_that_stays_on_the_device_passes(operands):
    gpu, cpu = operands
    with no_host_sync():
        result = gpu[gpu.long().flip(0)] * cpu.sum()
        result[:2].add_(1)
    assert result.device == torch.device("cuda:0")
    assert result.tolist() == [19, 13, 6, 0]


def test_a_kernel_gets_the_tensors_of_nested_named_tuples(operands):
    class Pair(NamedTuple):
        tensor: torch.Tensor
        inner: tuple | None = None

    def double_the_innermost(pair):
        return Pair(torch.from_numpy(2 * pair.inner.inner.tensor.numpy()))

    gpu, cpu = operands
    result = launch(double_the_innermost, Pair(gpu, Pair(gpu, Pair(gpu))))
    assert result.tensor.is_cuda
    assert result.tensor.tolist() == [0, 2, 4, 6]
    with pytest.raises(MixedDevicesError):
        launch(double_the_innermost, Pair(gpu, Pair(gpu, Pair(cpu))))
