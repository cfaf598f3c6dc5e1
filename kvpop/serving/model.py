"""The model that vLLM runs: its Transformers backend, with each layer's attention sent to the pages."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.model_executor.models.transformers import TransformersForCausalLM
from vllm.utils.torch_utils import set_default_torch_dtype

from kvpop.hf.layers import layer_attention
from kvpop.hf.probe import find_smoothing
from kvpop.hf.routing import install_hooks, routed_attention
from kvpop.kernels import FULL_PRECISION, Attention
from kvpop.serving.pages import LAYER, Pages
from kvpop.serving.settings import Service
from kvpop.serving.startup import ATTENTION_OPERATOR
from kvpop.serving.weights import Checkpoint

_IMPLEMENTATION = "kvpop_vllm"


class KvpopForCausalLM(TransformersForCausalLM):
    # To vLLM, a model whose state does not grow. This rotates on its snapshots of a page.
    is_attention_free = True

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        model = vllm_config.model_config
        device = vllm_config.device_config.device
        # vLLM builds a model under its dtype and device, and scorers stay in fp32.
        with set_default_torch_dtype(torch.float32), torch.device("cpu"):
            service = Service.of(model, device)
            checkpoint = Checkpoint(service)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._spec = service.spec
        self._checkpoint = checkpoint
        self._device = device
        with set_default_torch_dtype(torch.float32):
            attention = layer_attention(self.model, self._spec, [device] * self._spec.shape.layers)
            self.pages = Pages(vllm_config, service, attention)
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        self.text_config._attn_implementation = _IMPLEMENTATION
        # For as long as the model lives.
        install_hooks(self.model, self._spec, ExitStack())
        if period := self._spec.rope_period:
            self.model.rotary_emb.register_forward_pre_hook(
                partial(_wrap_positions, period), with_kwargs=True
            )
        message = "kvpop: %s in %d slots a head at %d bits, %d bytes a request on each rank."
        init_logger("vllm.kvpop").info(
            message, service.settings.policy, service.budget.slots, service.budget.bits, self.pages.nbytes
        )

    def _get_attn_cls(self) -> type[nn.Module]:
        # In place of the layers that would ask for a dense cache.
        return nn.Identity

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return super().load_weights(self._checkpoint.checked_and_tuned(weights))

    def process_weights_after_loading(self) -> None:
        """vLLM calls this once the weights can be run, and before it makes the pages."""
        pages = self.pages
        if pages.service.budget.bits == FULL_PRECISION:
            return
        with set_default_torch_dtype(torch.float32):
            # `forward` goes round vLLM's compiler.
            found = find_smoothing(self.model.forward, self.model, self._spec, pages.attention, self._device)
        pages.attention = [
            each._replace(smoothing=own) for each, own in zip(pages.attention, found, strict=True)
        ]

    @classmethod
    def get_mamba_state_copy_funcs(cls, mamba_types: Iterable[Any]) -> dict[Any, tuple[Any, ...]]:
        return dict.fromkeys(mamba_types, (get_temporal_copy_spec,))


def _wrap_positions(
    period: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """As `Rope` expects. It happens here, inside the compiled model, whose inputs a CUDA graph holds by address."""
    if "position_ids" in kwargs:
        return args, {**kwargs, "position_ids": kwargs["position_ids"] % period}
    return (args[0], args[1] % period, *args[2:]), kwargs


def _attention(
    module: Any, query: Tensor, keys: Tensor, values: Tensor, *_: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Be transformers' attention function. Only the pass that finds the smoothing brings an `Attend` of its own."""
    kwargs = {"kvpop_attend": _attend_in_pages, "scaling": module.scaling, **kwargs}
    return routed_attention(module, query, keys, values, **kwargs)


def _attend_in_pages(
    layer: int, query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, _: Attention
) -> Tensor:
    """The vectors are `[1, heads, T, D]`, with all requests' tokens in one row."""
    query, keys, values = (each[0].transpose(0, 1) for each in (query, keys, values))
    out = query.new_empty(query.shape)
    serve = _serve_operator if torch.compiler.is_compiling() else _serve
    serve(layer, query, keys, values, hidden[0], out)
    return out.transpose(0, 1)[None]


def _serve(layer: int, query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, out: Tensor) -> None:
    context = get_forward_context()
    if not context.attn_metadata:
        # vLLM is measuring how much memory is left for pages.
        out.zero_()
        return
    engine = context.no_compile_layers[LAYER].engine
    batch = context.attn_metadata[LAYER]
    out.copy_(engine.attend(layer, query, keys, values, hidden, batch))


# Opaque to the compiler, and with an `out` that the graph around it owns, so that CUDA graphs can stop at it.
_serve_operator = torch.library.custom_op(ATTENTION_OPERATOR, _serve, mutates_args=("out",))
