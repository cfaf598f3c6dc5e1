"""What needs vLLM is skipped without it. `make test-vllm` makes an environment in which it runs."""

import os

import pytest
from serving.harness import saved_model


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    local = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
    for name, value in local.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv(
        "VLLM_ENABLE_V1_MULTIPROCESSING", os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    )
    # vLLM would take Triton's interpreter for a device.
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture
def llama(tmp_path):
    return saved_model("llama", tmp_path / "llama")
