"""Models as people hand them over: wrapped, offloaded, or given more than text."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from kvpop.errors import KvpopError

_NOT_TEXT = ("pixel_values", "input_features", "image_features", "mm_encoder_outputs")


def unwrapped(model: Any) -> PreTrainedModel:
    """The model to which `torch.compile` or PEFT hand their calls on."""
    model = getattr(model, "_orig_mod", model)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise KvpopError(
                "Prompt and prefix tuning add tokens that kvpop's cache would not see. Use an adapter that changes "
                "the weights, such as LoRA."
            )
        return unwrapped(model.get_base_model())
    if not isinstance(model, PreTrainedModel):
        raise KvpopError(f"kvpop needs a model from transformers, and got a {type(model).__name__}.")
    if model.device.type == "meta":
        raise KvpopError(
            "This model's embeddings are offloaded or not loaded. Give them a device in device_map."
        )
    return model


def check_call(arguments: Mapping[str, Any]) -> None:
    """Refuse the keyword arguments of `forward` or `generate` that kvpop would get wrong."""
    if any(
        name.startswith(_NOT_TEXT) and value is not None and len(value) for name, value in arguments.items()
    ):
        raise KvpopError(
            "kvpop handles only text, and this call has an image, video or sound. Leave that out, or make the call "
            "outside the kvpop.attach block."
        )
    if arguments.get("output_attentions"):
        raise KvpopError(
            "kvpop never holds attention weights, so it cannot return them. Leave out output_attentions; "
            "cache.positions(layer) says which tokens a layer sees."
        )
    if arguments.get("cache_implementation") == "quantized":
        raise KvpopError(
            "kvpop rounds keys and values in its own way. Give kvpop.attach bits=4, in place of "
            'cache_implementation="quantized".'
        )


def twin_of(model: PreTrainedModel) -> PreTrainedModel:
    """The same memory under modules, parameters and a config of its own, which may be hooked, frozen or moved."""
    twin = copy.deepcopy(model, {id(weight): _sharing(weight) for weight in model.parameters()})
    _restore_order_of_codes(twin)
    return twin


def _restore_order_of_codes(twin: PreTrainedModel) -> None:
    """On a CPU with bf16 instructions, bitsandbytes puts 4-bit weights in an order through which no gradient passes."""
    for module in twin.modules():
        state = getattr(module._parameters.get("weight"), "quant_state", None)
        if state is not None and getattr(state, "packing_format_for_cpu", False):
            # This undoes it, but leaves plain scales transposed. So it must never be called on the user's model.
            module.state_dict()
            if state.absmax.ndim == 2:
                state.absmax = state.absmax.T.flatten().float()


def _sharing(weight: Any) -> Any:
    if weight.is_inference() and type(weight) is torch.nn.Parameter:
        # No gradient passes a tensor made under `inference_mode`, but one passes a new tensor on its memory.
        plain = torch.empty(0, dtype=weight.dtype, device=weight.device)
        plain.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())
        return torch.nn.Parameter(plain, weight.requires_grad)
    twin = copy.copy(weight)
    if hasattr(twin, "quant_state"):
        # bitsandbytes moves the scales in place, and tells the weight's module.
        twin.quant_state = copy.deepcopy(weight.quant_state)
        twin.module = None
    return twin
