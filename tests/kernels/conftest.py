import functools
import importlib
import os
from dataclasses import dataclass

import pytest
import torch

from kvpop import kernels
from kvpop.kernels.sparse.autograd import attend

SUBPACKAGES = {
    "running_topk": "topk",
    "sparse_attention": "sparse",
    "future_attention": "future",
    "paged_step": "paged",
    "paged_chunk": "paged",
}


@dataclass(frozen=True)
class FastPath:
    """One way to run the kernels: "cpu", Triton in its "interpreter", or Triton on "cuda"."""

    name: str

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    def pick(self, **by_path):
        return by_path[self.name]

    def require(self, dtype):
        if self.name == "interpreter" and dtype == torch.bfloat16:
            pytest.skip("Triton's interpreter has no bf16 arithmetic")

    def kernel(self, name):
        if self.name != "interpreter":
            return getattr(kernels, name)
        module = importlib.import_module(f"kvpop.kernels.{SUBPACKAGES[name]}.gpu")
        return functools.partial(attend, module) if name == "sparse_attention" else getattr(module, name)


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def path(request):
    if request.param != "cpu":
        pytest.importorskip("triton")
    if request.param == "interpreter" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton is compiling for a card")
    return FastPath(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def make_expiry():
    """Strictly increasing, with uneven gaps, and at least `lifetime` after each token."""

    def make(shape, lifetime):
        return (torch.rand(shape) < 0.1).cumsum(-1) + torch.arange(shape[-1]) + lifetime

    return make


@pytest.fixture
def make_heads():
    """Random `[b, H, N, D]`, as the transposed view that transformers passes."""

    def make(batch, heads, length, dim, dtype=torch.float32, device="cpu"):
        return torch.randn(batch, length, heads, dim).to(device, dtype).transpose(1, 2)

    return make
