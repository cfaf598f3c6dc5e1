"""What the CPU paths share: the compiled softmax, and threads that take whole tiles."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvpop.kernels import cpu_threads, future_attention, running_topk, sparse_attention
from kvpop.kernels.cpu_softmax import weigh_rows
from kvpop.kernels.future import cpu as future_cpu
from kvpop.kernels.future import reference as future_reference
from kvpop.kernels.sparse import cpu as sparse_cpu
from kvpop.kernels.sparse import reference as sparse_reference


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(cpu_threads, "_WORTH_SHARING", 0)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def weighed(logits, bias):
    weights, (peaks, totals) = logits.clone(), torch.empty(2, *logits.shape[:2])
    weigh_rows(weights.numpy(), bias.numpy(), peaks.numpy(), totals.numpy())
    return weights, peaks, totals


def test_weights_have_the_precision_of_fp32():
    logits = torch.linspace(-59, 0, 10_007)[None, None]
    weights, peaks, totals = weighed(logits, torch.zeros(1, 10_007))
    torch.testing.assert_close(weights.double(), logits.double().exp2(), rtol=3e-7, atol=0)
    assert peaks.item() == 0
    assert totals.item() == pytest.approx(weights.sum().item(), rel=1e-5)


def test_a_masked_logit_weighs_nothing_and_a_nan_shows():
    logits, bias = torch.zeros(1, 2, 64), torch.zeros(2, 64)
    bias[0, :40], logits[0, 1, 7] = -math.inf, math.nan
    weights, _, totals = weighed(logits, bias)
    assert weights[0, 0].tolist() == [0] * 40 + [1] * 24
    assert totals[0, 1].isnan()


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("large_logits", [1, 1 << 30])
def test_threads_give_the_twins_results(make_heads, monkeypatch, mode, large_logits):
    monkeypatch.setattr(sparse_cpu, "_LARGE_LOGITS", large_logits)
    monkeypatch.setattr(future_cpu, "_KEY_BLOCK", 100)
    with mode():
        query, keys, values = (make_heads(2, heads, 400, 16).requires_grad_() for heads in (4, 2, 2))
        arguments = (query, keys, values, running_topk(torch.randn(2, 2, 400).double(), 40, 8).ends, 0.25)
        out, lse = sparse_attention(*arguments)
        torch.testing.assert_close(
            (out, lse), sparse_reference.sparse_attention(*arguments), atol=1e-4, rtol=0
        )
        arguments = (query, keys, lse, 0.25, 8, 250)
        torch.testing.assert_close(
            future_attention(*arguments), future_reference.future_attention(*arguments), atol=1e-4, rtol=0
        )


@pytest.mark.usefixtures("three_threads")
def test_only_the_tiles_threads_are_held_to_one_core():
    cpu_threads._pool.cache_clear()
    counts = []
    cpu_threads.for_each(lambda _: counts.append(torch.get_num_threads()), range(6), logits=1)
    assert counts == [1] * 6
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 3
