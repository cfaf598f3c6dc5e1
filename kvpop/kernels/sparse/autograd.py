"""Joins a device's forward and backward passes into one differentiable function."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from kvpop.kernels.arithmetic import attention_dtype
from kvpop.kernels.sparse.gates import Gates


class Inputs(NamedTuple):
    """The arguments of `sparse_attention`, with query, keys and values in one dtype."""

    query: Tensor
    keys: Tensor
    values: Tensor
    ends: Tensor
    scale: float
    gates: Gates | None
    softcap: float | None = None


class WantedGradients(NamedTuple):
    """Which gradients the backward pass must return."""

    query: bool
    keys: bool
    values: bool
    priorities: bool
    cutoffs: bool


class Gradients(NamedTuple):
    """Each holds its input's elements in order, in any shape and float dtype; None if not wanted."""

    query: Tensor | None
    keys: Tensor | None
    values: Tensor | None
    priorities: Tensor | None
    cutoffs: Tensor | None


class DevicePath(Protocol):
    """What the modules `cpu` and `gpu` provide."""

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, inputs: Inputs, lse: Tensor, grad_out: Tensor, baseline: Tensor, wanted: WantedGradients
    ) -> Gradients:
        """A logit's gradient is `probability * (grad_out . value - baseline)`; `baseline` is `[b, Hq, T]`."""


def attend(
    path: DevicePath,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    ends: Tensor,
    scale: float,
    gates: Gates | None = None,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`kvpop.kernels.sparse_attention` on the given path."""
    dtype = attention_dtype(query)
    priorities, cutoffs, window = (None, None, 0) if gates is None else gates
    out, lse = _SparseAttention.apply(
        query.to(dtype),
        keys.to(dtype),
        values.to(dtype),
        priorities,
        cutoffs,
        ends,
        scale,
        softcap,
        window,
        path,
    )
    return out.to(query.dtype), lse


class _SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        priorities: Tensor | None,
        cutoffs: Tensor | None,
        ends: Tensor,
        scale: float,
        softcap: float | None,
        window: int,
        path: DevicePath,
    ) -> tuple[Tensor, Tensor]:
        with torch.autocast(query.device.type, enabled=False):
            out, lse = path.forward(
                Inputs(query, keys, values, ends, scale, _gates(priorities, cutoffs, window), softcap)
            )
        ctx.save_for_backward(query, keys, values, priorities, cutoffs, ends, out, lse)
        ctx.scale = scale
        ctx.softcap = softcap
        ctx.window = window
        ctx.path = path
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        *sources, ends, out, lse = ctx.saved_tensors
        query, keys, values, priorities, cutoffs = sources
        inputs = Inputs(
            query, keys, values, ends, ctx.scale, _gates(priorities, cutoffs, ctx.window), ctx.softcap
        )
        wanted = WantedGradients(*ctx.needs_input_grad[: len(sources)])
        with torch.autocast(query.device.type, enabled=False):
            # The LSE's derivative by a logit is that logit's probability, so it only shifts the baseline.
            baseline = (grad_out.float() * out).sum(-1) - grad_lse
            grads = ctx.path.backward(inputs, lse, grad_out, baseline, wanted)
        shaped = (
            None if grad is None else grad.reshape(source.shape).to(source.dtype)
            for grad, source in zip(grads, sources, strict=True)
        )
        return (*shaped, None, None, None, None, None)


def _gates(priorities: Tensor | None, cutoffs: Tensor | None, window: int) -> Gates | None:
    if priorities is None or cutoffs is None:
        return None
    return Gates(priorities.float(), cutoffs.float(), window)
