"""What a GPU would be asked for. These are counts, and the same on every machine."""

import os

import pytest
import torch

from kvpop.bench import launches, tiles
from kvpop.bench.samples import dirty_layer, requests_of
from kvpop.bench.workload import Workload
from kvpop.hf.configs import shape_of
from kvpop.kernels import Attention, Quantizer

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def model():
    return launches.narrow_model()


@pytest.mark.parametrize(("kind", "most"), [("mlp", 700), ("mlstm", 1500)])
def test_a_step_with_prompts_has_few_launches_whatever_their_sizes_and_no_sync(model, kind, most):
    shape = shape_of(model.config)
    assert (shape.layers, shape.kv_heads) == (36, 8)
    steps = [launches.server_step(shape, kind, [1, *sizes, 1]) for sizes in launches.PROMPTS.values()]
    assert len({step.launches for step in steps}) == 1
    assert 10 * shape.layers < steps[0].launches <= most
    assert not any(step.syncs for step in steps)


def test_attach_issues_little_more_than_dense(model):
    ours, dense = launches.attached_and_dense(model, [3, 20, 100])
    assert ours.launches <= 1.4 * dense.launches and ours.operations <= 1.4 * dense.operations


def test_each_way_of_reading_back_counts_as_a_sync():
    numbers = torch.arange(4)
    reads = [numbers.tolist, numbers.nonzero, lambda: int(numbers[0]), lambda: numbers[[0, 1]]]
    assert [launches._issued_by(read).syncs for read in reads] == [1] * len(reads)
    assert launches._issued_by(lambda: (numbers[numbers] + 1).view(2, 2)) == launches.Issued(2, 3, 0)


def test_a_long_chunk_visits_little_more_than_its_living_pairs_fill():
    result = tiles.counts(None, Workload(2048, 1, 1, 1, 1))
    assert all(1 <= ratio.value <= 1.3 for ratio in result.ratios)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="Triton is compiling for a card")
@pytest.mark.parametrize("quantizer", [None, Quantizer(4, 0)])
def test_the_counted_tiles_are_those_that_the_kernel_lists(quantizer, monkeypatch):
    from kvpop.kernels.paged import gpu

    length, window = 200, 8
    calls = {}

    def all_but_attention(kernel, grid, **arguments):
        calls[kernel] = arguments
        if kernel is not gpu.chunk_kernel:
            kernel[grid](**arguments)

    monkeypatch.setattr(gpu, "launch", all_but_attention)
    vectors = torch.ones(length, 1, 16)
    layer = dirty_layer(1, [50], window, vectors, Attention(1.0), quantizer)
    priorities = torch.randn(1, length, generator=torch.Generator().manual_seed(0))
    priorities = priorities.to(layer.view("priorities").dtype)
    ends = gpu.paged_chunk(layer, requests_of([0], [length], [0], 0, "cpu"), *[vectors] * 4, priorities, 0)
    attention = calls[gpu.chunk_kernel]
    expected = tiles.list_lengths(ends[0], attention["BLOCK_Q"], quantizer and window)
    assert attention["listed_ptr"][: len(expected), 0, 0].tolist() == expected.tolist()
