"""A loaded model's layers: which of them attend, where they compute, and how."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvpop.cache_config import Placement
from kvpop.hf.configs import LINEAR, layer_kinds, shape_of
from kvpop.hf.miniature import frequencies_of
from kvpop.hf.spec import ModelSpec
from kvpop.kernels import Attention, Rope


def attending(decoder: PreTrainedModel) -> list[Any]:
    """The layers that keep keys and values. Everywhere else in kvpop, a layer's number counts only these."""
    kinds = layer_kinds(decoder.config)
    return [decoder.layers[index] for index, kind in enumerate(kinds) if kind != LINEAR]


def weight_of(module: nn.Module, name: str) -> Tensor:
    """A parameter's values, also if `device_map` has offloaded them."""
    if not module.get_parameter(name).is_meta:
        return module.get_parameter(name)
    from accelerate.utils import align_module_device

    with align_module_device(module.get_submodule(name.rpartition(".")[0]), "cpu"):
        return module.get_parameter(name).detach()


def layer_devices(model: PreTrainedModel) -> list[torch.device]:
    return list(map(_device_of, attending(model.get_decoder())))


def _device_of(layer: nn.Module) -> torch.device:
    """An offloaded layer's weights are nowhere, until a hook brings them to where it computes."""
    hooks = (getattr(module, "_hf_hook", None) for module in layer.modules())
    places = (getattr(hook, "execution_device", None) for hook in hooks)
    return torch.device(next((each for each in places if each is not None), next(layer.parameters()).device))


def placement_of(model: PreTrainedModel) -> Placement:
    runs = list(groupby(layer_devices(model)))
    return Placement(shape_of(model.config), model.dtype, len(runs))


def rope_limit_of(decoder: PreTrainedModel) -> int | None:
    """`rope_limit` of the model as it was built, whatever its configuration has been edited to since."""
    rotary = decoder.rotary_emb
    kind = getattr(rotary, "rope_type", None)
    if kind == "dynamic":
        return int(rotary.original_max_seq_len)
    if kind != "longrope":
        return None
    limit = int(rotary.config.rope_parameters["original_max_position_embeddings"])
    short = rotary.original_inv_freq
    long = getattr(rotary, "long_inv_freq", None)
    long = ROPE_INIT_FUNCTIONS[kind](rotary.config, seq_len=limit + 1)[0] if long is None else long
    return None if torch.equal(short, long.to(short)) else limit


def layer_frequencies(decoder: PreTrainedModel, spec: ModelSpec) -> list[Tensor]:
    """Return the model's own, which a cast of the model rounds. A layer without positions rotates by 0."""
    return [frequencies_of(decoder, layer.kind).float() * layer.uses_rope for layer in spec.layers]


def layer_attention(
    decoder: PreTrainedModel, spec: ModelSpec, devices: list[torch.device]
) -> list[Attention]:
    """Return how each layer attends: its `spec`, with the numbers that only the loaded model has."""
    period = None if rope_limit_of(decoder) else spec.rope_period
    found = []
    for layer, frequencies, device in zip(
        spec.layers, layer_frequencies(decoder, spec), devices, strict=True
    ):
        module = decoder.layers[layer.index].self_attn
        sink_logits = None
        if layer.learned_sinks:
            sink_logits = weight_of(module, layer.learned_sinks).detach().float().to(device)
        attention = Attention(
            scale=module.scaling,
            sliding_window=layer.sliding_window,
            softcap=layer.softcap,
            sink_logits=sink_logits,
            rope=None if period is None else Rope(frequencies.to(device), period),
        )
        found.append(attention)
    return found
