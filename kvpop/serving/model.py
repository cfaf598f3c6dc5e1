"""The model that vLLM runs: its Transformers backend, with each layer's attention sent to the pages."""

from collections.abc import Iterable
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

from kvpop.hf.configs import rope_period
from kvpop.hf.layers import layer_attention
from kvpop.hf.probe import find_smoothing
from kvpop.hf.routing import Attend, pass_layer
from kvpop.hf.traits import LayerTraits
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
        attention = [layer.self_attn for layer in self.model.layers]
        with set_default_torch_dtype(torch.float32):
            # vLLM has changed the model's class by now, so no miniature of it would run. Its families are all plain.
            plain = [LayerTraits(uses_rope=True, interleaved_dims=0, softcap=None, sinks=None)] * len(
                attention
            )
            self.pages = Pages(
                vllm_config, service, layer_attention(self.model, [device] * len(plain), plain)
            )
        self._checkpoint = checkpoint
        self._device = device
        self._traits = plain
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        self.text_config._attn_implementation = _IMPLEMENTATION
        for number, module in enumerate(attention):
            module.register_forward_pre_hook(partial(pass_layer, number, 0), with_kwargs=True)
        if period := rope_period(model.hf_config):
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
            found = find_smoothing(
                self.model.forward, self.model, pages.attention, self._device, self._traits
            )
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
    module: Any,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *_: Any,
    kvpop_layer: tuple[int, Tensor, int],
    kvpop_attend: Attend | None = None,
    **__: Any,
) -> tuple[Tensor, None]:
    """The vectors are `[1, heads, T, D]`, with all requests' tokens in one row."""
    if kvpop_attend is not None:
        # The pass that finds the smoothing.
        layer, hidden, _neighbours = kvpop_layer
        output = kvpop_attend(layer, query, keys, values, hidden, Attention(module.scaling))
        return output.transpose(1, 2).contiguous(), None
    query, keys, values = (each[0].transpose(0, 1) for each in (query, keys, values))
    out = query.new_empty(query.shape)
    layer, hidden, _neighbours = kvpop_layer
    (_serve_operator if torch.compiler.is_compiling() else _serve)(layer, query, keys, values, hidden[0], out)
    return out[None], None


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
