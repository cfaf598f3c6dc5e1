"""Sparse attention on CPU: hands tensors to the compiled kernels."""

import torch
from torch import Tensor

from kvpop.kernels.arithmetic import LN_2, as_fp32_array
from kvpop.kernels.cpu_threads import share_tasks
from kvpop.kernels.sparse.autograd import Gradients, Inputs, WantedGradients
from kvpop.kernels.sparse.cpu_backward import Sums, Upstream, differentiate
from kvpop.kernels.sparse.cpu_blocks import Arrays
from kvpop.kernels.sparse.cpu_forward import attend

# Each of a head's tasks in the backward pass holds its own gradients of the keys and values.
_MOST_PARTS = 8


def forward(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The output `[b, Hq, T, D]` and the LSE `[b, Hq, T]`."""
    shape = inputs.query.shape
    if shape[2] == 1 and inputs.gates is None and not inputs.softcap:
        return _one_query(inputs)
    out = torch.empty(shape, dtype=torch.float32)
    lse = torch.empty(shape[:-1], dtype=torch.float32)
    results = (tensor.flatten(0, 1).numpy() for tensor in (out, lse))
    share_tasks(attend, _arrays(inputs), *results, logits=_most_logits(inputs))
    return out.to(inputs.query.dtype), lse


def backward(
    inputs: Inputs, lse: Tensor, grad_out: Tensor, baseline: Tensor, wanted: WantedGradients
) -> Gradients:
    arrays = _arrays(inputs)
    upstream = Upstream(*(as_fp32_array(tensor.flatten(0, 1)) for tensor in (lse, grad_out, baseline)))
    parts = min(_MOST_PARTS, -(-2 * torch.get_num_threads() // len(arrays.keys)))
    gated = wanted.priorities or wanted.cutoffs
    sums = (
        lse.new_zeros(wanted.query * len(arrays.query), *arrays.query.shape[1:]),
        lse.new_zeros(wanted.keys * parts, *arrays.keys.shape),
        lse.new_zeros(wanted.values * parts, *arrays.values.shape),
        lse.new_zeros(gated * parts, *arrays.priorities.shape),
        lse.new_zeros(arrays.cutoffs.shape),
    )
    share_tasks(
        differentiate, arrays, upstream, Sums(*map(Tensor.numpy, sums)), parts, logits=_most_logits(inputs)
    )
    grads = sums[0], *(of_tokens.sum(0) for of_tokens in sums[1:4]), sums[4]
    return Gradients(*(grad if want else None for grad, want in zip(grads, wanted, strict=True)))


def _one_query(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """A decoding step of the baselines that have no `Step`. The kernel would fill one lane and pay for all."""
    query, keys, values, ends, scale, *_ = inputs
    grouped = scale * query.float().reshape(*keys.shape[:2], -1, query.shape[3])
    logits = (grouped @ keys.float().mT).masked_fill_(ends[:, :, None] < keys.shape[2], -torch.inf)
    out = logits.softmax(-1) @ values.float()
    return out.view(query.shape).to(query.dtype), logits.logsumexp(-1).view(query.shape[:-1])


def _arrays(inputs: Inputs) -> Arrays:
    query, keys, values, ends, scale, gates, softcap = inputs
    priorities, cutoffs, window = (ends[:0], ends[:0], 0) if gates is None else gates
    floats = [as_fp32_array(tensor.flatten(0, 1)) for tensor in (query, keys, values, priorities, cutoffs)]
    settings = float(scale), (softcap or 0) / LN_2, int(window)
    return Arrays._make([*floats, ends.flatten(0, 1).long().contiguous().numpy(), *settings])


def _most_logits(inputs: Inputs) -> int:
    return inputs.query.shape[:-1].numel() * inputs.keys.shape[2]
