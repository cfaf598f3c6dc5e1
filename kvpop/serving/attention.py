"""Puts kvpop in the place of each attention layer of a model that vLLM has built."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention as DenseAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.models.utils import extract_layer_index

from kvpop.errors import KvpopError
from kvpop.hf.miniature import deinterleaved
from kvpop.serving.pages import LAYER, Pages
from kvpop.serving.settings import Service
from kvpop.serving.startup import ATTENTION_OPERATOR


class PagedAttention(nn.Module):
    """Takes the calls of one `dense` layer. `number` is among those that keep keys: its own, or its lender's."""

    def __init__(self, dense: DenseAttention, number: int, service: Service, borrows: bool) -> None:
        super().__init__()
        self.number = number
        self.borrows = borrows
        self.scale = dense.impl.scale
        self._interleaved_dims = service.spec.layers[number].interleaved_dims
        self._hidden: Tensor | None = None
        # vLLM's classes read these.
        self.layer_name = dense.layer_name
        self.num_heads = dense.num_heads
        self.num_kv_heads = dense.num_kv_heads
        self.head_size = dense.head_size
        self.sliding_window = dense.sliding_window
        self.has_sink = dense.has_sink

    def note_input(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Be a hook on the module that is given the layer's input. Beside it come only whole numbers and tuples."""
        given = (kwargs.get("hidden_states"), *args)
        self._hidden = next((each for each in given if isinstance(each, Tensor) and _is_plain(each)), None)

    def forward(self, query: Tensor, key: Tensor | None, value: Tensor | None) -> Tensor:
        """Each is `[T, heads * D]`, with all requests' tokens in one row."""
        query = deinterleaved(self._by_head(query), self._interleaved_dims)
        keys = values = None
        if not self.borrows:
            assert key is not None and value is not None
            keys = deinterleaved(self._by_head(key), self._interleaved_dims)
            values = self._by_head(value)
        hidden = None if self._hidden is None else self._hidden.flatten(0, -2)
        self._hidden = None
        # Zeros, for the tokens that only fill a graph's batch.
        out = query.new_zeros(query.shape)
        serve = _serve_operator if torch.compiler.is_compiling() else _serve
        serve(self.number, query, keys, values, hidden, out)
        return out.flatten(1)

    def _by_head(self, vectors: Tensor) -> Tensor:
        return vectors.reshape(vectors.shape[0], -1, self.head_size)


def take_over(model: nn.Module, config: VllmConfig, service: Service) -> dict[PagedAttention, nn.Module]:
    """Replace the layers that would ask for a dense cache. Returns the new ones in order, each with its parent."""
    spec = service.spec
    context = config.compilation_config.static_forward_context
    numbers = {layer.index: number for number, layer in enumerate(spec.layers)}
    lenders = {borrower.index: borrower.lender for borrower in spec.borrowers}
    dense = {
        extract_layer_index(module.layer_name): (path, module)
        for path, module in model.named_modules()
        if type(module) is DenseAttention
    }
    if dense.keys() != numbers.keys() | lenders.keys():
        raise not_servable(service, "its plain attention layers are not those of transformers' class")

    replaced = {}
    for index, (path, module) in sorted(dense.items()):
        parent_path, _, name = path.rpartition(".")
        parent = model.get_submodule(parent_path)
        paged = PagedAttention(module, (numbers | lenders)[index], service, borrows=index in lenders)
        setattr(parent, name, paged)
        del context[module.layer_name]
        if service.policy.reads_hidden and not paged.borrows:
            is_whole_layer = parent_path.rpartition(".")[2].isdecimal()
            entrance = _first_projection(parent) if is_whole_layer else parent
            entrance.register_forward_pre_hook(paged.note_input, with_kwargs=True)
        replaced[paged] = parent

    caches = (layer for layer in context.values() if isinstance(layer, AttentionLayerBase))
    if not all(isinstance(layer, MambaBase) for layer in caches):
        raise not_servable(service, "it has a cache that is neither plain attention's nor a recurrent state")
    return replaced


def not_servable(service: Service, reason: str) -> KvpopError:
    return KvpopError(
        f"kvpop cannot take over vLLM's class for a model of type {service.config.model_type}: {reason}. Run it with "
        "kvpop.attach."
    )


def _first_projection(layer: nn.Module) -> nn.Module:
    return next(child for child in layer.children() if isinstance(child, ColumnParallelLinear))


def _is_plain(tensor: Tensor) -> bool:
    """A fused kernel may hand a layer its input already quantized."""
    return tensor.is_floating_point() and tensor.element_size() > 1


def _serve(
    layer: int, query: Tensor, keys: Tensor | None, values: Tensor | None, hidden: Tensor | None, out: Tensor
) -> None:
    context = get_forward_context()
    pages: Pages = context.no_compile_layers[LAYER]
    if pages.probe:
        out.copy_(pages.probe(layer, query, keys, values, hidden))
        return
    if not context.attn_metadata:
        # vLLM is measuring how much memory is left for pages.
        out.zero_()
        return
    engine = pages.engine
    batch = context.attn_metadata[LAYER]
    if keys is None or values is None:
        engine.attend_borrowed(layer, query, batch, out)
        return
    if engine.rules[layer].borrowers:
        # They read these later, when a compiled model may have reused the memory.
        keys = keys.clone()
        values = values.clone()
    hidden = query.new_empty(len(query), 0) if hidden is None else hidden
    engine.attend(layer, query, keys, values, hidden, batch, out)


# Opaque to the compiler, and with an `out` that the graph around it owns, so that CUDA graphs can stop at it.
_serve_operator = torch.library.custom_op(ATTENTION_OPERATOR, _serve, mutates_args=("out",))
