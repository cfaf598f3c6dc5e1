"""Makes torch, and the libraries that ask it, see a machine with one GPU."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pretend_cuda.rules import note_sync
from pretend_cuda.stand_ins import replace_kernels
from pretend_cuda.tensor import CudaMode

AMPERE = (8, 0)
TURING = (7, 5)
MEMORY = 2**36


@contextmanager
def pretend_gpu(capability=AMPERE):
    """Inside the block there is a GPU of this compute capability. Outside it, the machine is as it was."""
    with ExitStack() as stack:
        monkeypatch = stack.enter_context(pytest.MonkeyPatch.context())
        replace_kernels(monkeypatch)
        for name, answer in _answers(capability).items():
            monkeypatch.setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: note_sync("synchronize"))

        # A dispatch mode holds for one thread, so weights must load and gradients flow in this one.
        monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # `torch.tensor(..., device="cuda")` then builds on the CPU and moves, where the mode can see it.
        stack.enter_context(_switched_on(torch._C._set_only_lift_cpu_tensors))
        # `Module.to` then keeps each parameter's identity, as it does between real devices.
        stack.enter_context(_switched_on(torch.__future__.set_swap_module_params_on_conversion))
        # transformers compiles its decoding steps on CUDA, and Inductor would need a real card.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(CudaMode())
        yield


def _answers(capability):
    """What each function of `torch.cuda` returns."""
    major, minor = capability
    properties = SimpleNamespace(name="pretend", major=major, minor=minor, total_memory=MEMORY)
    return {
        "_lazy_init": None,
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
        "get_device_properties": properties,
        "is_bf16_supported": capability >= AMPERE,
        "is_current_stream_capturing": False,
        "mem_get_info": (MEMORY, MEMORY),
        "get_device_capability": capability,
        "get_device_name": properties.name,
        # Its random numbers come from the CPU's generator.
        "get_rng_state": torch.empty(0, dtype=torch.uint8),
        "get_rng_state_all": [],
        "set_rng_state": None,
        "set_rng_state_all": None,
    }


@contextmanager
def _switched_on(switch):
    switch(True)
    try:
        yield
    finally:
        switch(False)
