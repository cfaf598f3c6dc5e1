"""How many requests fit on a GPU, before any weight is loaded. This file needs no vLLM.

vLLM captures CUDA graphs only if it has a page for each of `max_num_seqs` requests. It fixes that setting before it
loads the model, and counts the pages afterwards. So unless the user has set their memory, they must be estimated.
"""

import copy
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, PretrainedConfig

from kvpop.errors import KvpopError
from kvpop.hf.configs import mlp_width
from kvpop.serving.settings import Service

# vLLM gives its first page to no request.
_NULL_PAGES = 1
# For CUDA, NCCL and the graphs, of which vLLM captures more on larger GPUs. Generous guesses, not measurements.
_OVERHEAD_BYTES = 2 * 2**30
_OVERHEAD_SHARE = 0.02
# Sampling holds a request's logits in fp32 several times over: sorted, summed, masked, and with their indices.
_SAMPLING_BYTES_A_LOGIT = 32


@dataclass(frozen=True)
class Demand:
    """The bytes that a request takes on one rank: its part of a `page`, with a hybrid's recurrent state."""

    page: int

    @classmethod
    def of(cls, service: Service, ranks: int) -> "Demand":
        # Every rank allocates as much as the one with the largest heads.
        slots = max(service.layout(rank, ranks).nbytes for rank in range(ranks))
        return cls(slots + service.shape.linear_bytes(service.dtype.itemsize) // ranks)

    def requests_in(self, memory: int, extra_a_request: int = 0) -> int:
        """How many requests fit in `memory` bytes, if each takes `extra_a_request` beside its page."""
        return max(0, memory - _NULL_PAGES * self.page) // (self.page + extra_a_request)

    def check_one_fits(self, memory: int, source: str, fix: str) -> None:
        """`source` says where `memory` comes from, and `fix` how to get more."""
        if self.requests_in(memory):
            return
        pages = _NULL_PAGES + 1
        raise KvpopError(
            f"Not even one request fits. vLLM needs {pages} pages of {self.page / 1e6:,.2f} MB for it, and {source} "
            f"leaves {max(0, memory) / 1e6:,.2f} MB. Lower --budget, --memory or --bits, or {fix}."
        )


def weight_bytes(config: PretrainedConfig, dtype: torch.dtype, quantized: bool = False) -> int:
    """The size of a model's weights. If it is `quantized`, its layers' matrices count at 8 bits."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    everything = sum(each.numel() for each in model.parameters())
    matrices = sum(each.numel() for each in model.get_decoder().layers.parameters() if each.ndim >= 2)
    return (everything - matrices) * dtype.itemsize + matrices * (1 if quantized else dtype.itemsize)


def estimate_requests(
    demand: Demand, config: PretrainedConfig, gpu_memory: int, left: int, step_tokens: int, dtype: torch.dtype
) -> int:
    """How many requests fit in the bytes that the weights have `left` of a GPU, with steps of `step_tokens`.

    It errs low, since one too many would stop the server after it has loaded and compiled the model.
    """
    overhead = _OVERHEAD_BYTES + int(_OVERHEAD_SHARE * gpu_memory)
    # A layer peaks in its MLP, with the gate, the up projection and their product, beside a few hidden states.
    text = config.get_text_config()
    activations = step_tokens * (3 * mlp_width(text) + 8 * text.hidden_size) * dtype.itemsize
    sampling = _SAMPLING_BYTES_A_LOGIT * text.vocab_size
    return max(1, demand.requests_in(left - overhead - activations, sampling))
