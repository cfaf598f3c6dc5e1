import pytest
import torch

from kvpop.scorers import recurrence
from kvpop.scorers.base import shift
from kvpop.scorers.recurrence import Memory, mlstm_chunkwise, mlstm_step


def inputs(length, gate_scale=2.0, seed=0):
    torch.manual_seed(seed)
    vectors = [torch.randn(2, 3, length, width, dtype=torch.float64) for width in (8, 8, 6)]
    gates = [gate_scale * torch.randn(2, 3, length, dtype=torch.float64) + bias for bias in (0, 3)]
    return [x.requires_grad_() for x in (*vectors, *gates)]


def empty():
    return Memory(*(x.double() for x in Memory.empty((2, 3), 8, 6, "cpu")))


def in_pieces(cell, arguments, sizes):
    memory, outputs = empty(), []
    for piece in zip(*(x.split(sizes, 2) for x in arguments), strict=True):
        output, memory = cell(*piece, memory)
        outputs.append(output)
    return torch.cat(outputs, 2), memory


@pytest.mark.parametrize("gate_scale", [2.0, 100.0])
@pytest.mark.parametrize("sizes", [200, [1, 31, 33, 135]])
def test_chunks_equal_steps(monkeypatch, sizes, gate_scale):
    monkeypatch.setattr(recurrence, "_SEGMENT", 64)
    arguments = inputs(200, gate_scale)
    expected, actual = in_pieces(mlstm_step, arguments, 1), in_pieces(mlstm_chunkwise, arguments, sizes)
    torch.testing.assert_close(actual, expected, atol=1e-7, rtol=1e-7)
    gradients = [torch.autograd.grad(output.sin().sum(), arguments) for output, _ in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("delay", [0, 7])
def test_delayed_readout_matches_the_xlstm_package(delay):
    native = pytest.importorskip("mlstm_kernels.torch.chunkwise.native")
    backends = pytest.importorskip("xlstm.blocks.mlstm.backends")
    queries, keys, values, input_gate, forget_gate = (x.detach() for x in inputs(128))
    queries = shift(queries, delay)
    ours, _ = mlstm_chunkwise(queries, keys, values, input_gate, forget_gate, empty())
    chunked = native.mlstm_chunkwise__native_autograd(
        queries, keys, values, input_gate, forget_gate, eps=1e-6
    )
    parallel = backends.parallel_stabilized_simple(
        queries, keys, values, input_gate[..., None], forget_gate[..., None]
    )
    torch.testing.assert_close(ours, chunked, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours, parallel, atol=1e-3, rtol=1e-3)
