"""Sends a model's attention to kvpop, through transformers' attention interface."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from kvpop.errors import KvpopError
from kvpop.hf.linear import Recur, from_the_start, routed_forward
from kvpop.hf.mamba import mixer_of, scans_from_zero, stepwise_forward
from kvpop.hf.miniature import attention_of, deinterleaved
from kvpop.hf.patches import patched
from kvpop.hf.spec import ModelSpec, model_spec
from kvpop.kernels import Attention

IMPLEMENTATION = "kvpop"

# (layer, query, keys, values, hidden, how it attends) to the output, shaped like the query.
# The `Attention` has no sliding window or RoPE.
# A layer that borrows comes with its lender's number, keys and values, and None for `hidden`.
Attend = Callable[[int, Tensor, Tensor, Tensor, Tensor | None, Attention], Tensor]


@contextmanager
def routed(model: PreTrainedModel) -> Iterator[None]:
    """Inside the block, each layer calls the `Attend` that `routing_arguments` hands to the decoder."""
    with ExitStack() as undo:
        route(model, undo)
        yield


def route(model: PreTrainedModel, undo: ExitStack) -> None:
    """As `routed`, until `undo` is closed."""
    AttentionInterface.register(IMPLEMENTATION, routed_attention)
    AttentionMaskInterface.register(IMPLEMENTATION, _padding_mask)
    decoder = model.get_decoder()
    spec = model_spec(model.config)
    if decoder.config._attn_implementation == IMPLEMENTATION:
        raise KvpopError("kvpop is already attached to this model. Leave that block before you open another.")
    undo.callback(decoder.set_attn_implementation, decoder.config._attn_implementation)
    decoder.set_attn_implementation(IMPLEMENTATION)
    install_hooks(decoder, spec, undo)


def install_hooks(decoder: PreTrainedModel, spec: ModelSpec, undo: ExitStack) -> None:
    """Make each layer tell kvpop which one it is, until `undo` is closed."""
    for number, layer in enumerate(spec.layers):
        hook = partial(_pass_layer, number, layer.interleaved_dims)
        module = attention_of(decoder.layers[layer.index])
        undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
    for borrower in spec.borrowers:
        hook = partial(_pass_lender, borrower.lender, spec.layers[borrower.lender].interleaved_dims)
        module = decoder.layers[borrower.index].self_attn
        undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
    for number, index in enumerate(spec.linear_layers):
        mixer = mixer_of(decoder.layers[index])
        if scans_from_zero(mixer):
            undo.enter_context(patched(mixer, {"forward": stepwise_forward(mixer)}))
        also_attends = any(layer.index == index for layer in spec.layers)
        module = mixer if also_attends else decoder.layers[index]
        undo.enter_context(patched(module, {"forward": routed_forward(module.forward, number, index)}))


def routing_arguments(attend: Attend, position_ids: Tensor, recur: Recur = from_the_start) -> dict[str, Any]:
    """Keyword arguments for the decoder. Given any 4D mask, transformers builds no S x S one."""
    placeholder = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=position_ids.device)
    return {
        "kvpop_attend": attend,
        "kvpop_recur": recur,
        "position_ids": position_ids,
        "attention_mask": placeholder,
    }


def real_tokens(mask: Tensor | dict[str, Tensor] | None, batch: int, width: int) -> Tensor | None:
    """Which of a call's `width` columns are not padding, `[b, width]`, from any mask that reaches the decoder."""
    if isinstance(mask, dict):
        mask = next(iter(mask.values()))
    if mask is None:
        return None
    if mask.ndim == 2 and len(mask) == batch and mask.shape[1] >= width:
        return mask[:, -width:].bool()
    if mask.shape == (batch, 1, width, 1) and mask.dtype == torch.bool:
        return mask[:, 0, :, 0]
    raise KvpopError(
        f"An attention_mask of shape {list(mask.shape)} does not fit a call of {batch} rows of {width} tokens. "
        "Pass [batch, tokens], with 0 on padding; kvpop decides what else each token sees."
    )


def _padding_mask(q_length: int, attention_mask: Tensor | None = None, **_: Any) -> Tensor | None:
    """Only the new columns, copied, so that the mask keeps one shape and stride while decoding."""
    if attention_mask is None:
        return None
    return attention_mask[:, None, -q_length:, None].bool().clone(memory_format=torch.contiguous_format)


def pass_input_ids(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """For a multimodal model, which hands its decoder only embeddings."""
    return args, {**kwargs, "kvpop_input_ids": args[0] if args else kwargs.get("input_ids")}


def _pass_layer(
    number: int, interleaved_dims: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Tells the attention function its layer's number and input, and its `LayerSpec.interleaved_dims`."""
    return args, {
        **kwargs,
        "kvpop_layer": (number, args[0] if args else kwargs["hidden_states"], interleaved_dims),
    }


def _pass_lender(
    lender: int, interleaved_dims: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """As `_pass_layer`, for a layer that borrows."""
    return args, {**kwargs, "kvpop_layer": (lender, None, interleaved_dims)}


def routed_attention(
    module: Any, query: Tensor, keys: Tensor, values: Tensor, *_: Any, scaling: float, **kwargs: Any
) -> tuple[Tensor, None]:
    """Be transformers' attention function, and call the `Attend` that came with the call."""
    if "kvpop_attend" not in kwargs:
        raise KvpopError(
            "This model shares its config with one that kvpop is attached to. Give it a copy of the config, "
            "or call it outside the kvpop.attach block."
        )
    # Under autocast, RoPE promotes queries and keys to fp32.
    query = query.to(values.dtype)
    keys = keys.to(values.dtype)
    layer, hidden, interleaved_dims = kwargs["kvpop_layer"]
    query = deinterleaved(query, interleaved_dims)
    keys = deinterleaved(keys, interleaved_dims)
    attention = Attention(scaling, softcap=kwargs.get("softcap"), sink_logits=kwargs.get("s_aux"))
    output = kwargs["kvpop_attend"](layer, query, keys, values, hidden, attention)
    return output.transpose(1, 2).contiguous(), None
