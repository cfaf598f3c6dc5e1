"""Taking a model's `ModelIdentity`."""

import base64
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from kvpop.digests import digest
from kvpop.hf.configs import rope_settings, shape_of
from kvpop.hf.layers import weight_of
from kvpop.policy import ModelIdentity
from kvpop.policy.identity import SAMPLED

_SIGNS = 4096
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# They change no logit, or follow from the weights.
_BOOKKEEPING = (
    *("_", "architectures", "auto_map", "dtype", "id2label", "initializer_range", "label2id", "output_"),
    *("quantization_config", "return_dict", "transformers_version", "use_cache"),
)


def describe(model: PreTrainedModel) -> ModelIdentity:
    """Return its whole identity, for something that will be stored. It reads every weight."""
    return sketch(model).model_copy(update=checksums_of(model, {}))


def checksums_of(model: PreTrainedModel, originals: Mapping[str, Tensor]) -> dict[str, str]:
    """Return `ModelIdentity.checksum` and `buffers`. `originals` stand in for the weights of their names."""
    checksum = hashlib.sha256()
    for name in sorted(dict(model.named_parameters())):
        checksum.update(_all_bits_of(originals[name] if name in originals else weight_of(model, name)))
    buffers = dict(_other_tensors(model))
    return {
        "checksum": checksum.hexdigest()[:16],
        "buffers": digest("buffers", 1, buffers) if buffers else "",
    }


def _other_tensors(model: PreTrainedModel) -> Iterator[tuple[str, bytes]]:
    """Yield what a checkpoint stores beside the parameters, such as a quantized layer's codes or scales."""
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set and not buffer.is_meta:
                yield name, _all_bits_of(buffer)
        for name, weight in module.named_parameters(prefix, recurse=False):
            if getattr(weight, "quant_state", None) is not None:
                yield name, _block_scales(weight.quant_state)


def _block_scales(state: Any) -> bytes:
    """Return the scales of a 4-bit weight. bitsandbytes may rearrange them and round them to bf16 at any call."""
    scales = state.absmax
    if state.nested:
        from bitsandbytes.functional import dequantize_blockwise

        scales = dequantize_blockwise(scales, state.state2) + state.offset
    return scales.bfloat16().flatten().sort().values.view(torch.int16).cpu().numpy().tobytes()


WeightsState = tuple[str, int]


def weights_state(model: PreTrainedModel) -> WeightsState:
    """Return something quick to take, which changes when an adapter is switched or weights are loaded in place."""
    writes = sum(
        weight._version for weight in model.parameters() if not (weight.is_inference() or weight.is_meta)
    )
    return adapters_in_use(model), writes


def sketch(model: PreTrainedModel) -> ModelIdentity:
    """Return its identity without the checksum. That is enough to tell whether scorers suit it."""
    layers = model.get_decoder().layers
    embeddings = weight_of(model.get_input_embeddings(), "weight")
    return ModelIdentity(
        name=model.config.name_or_path or f"an unnamed {model.config.model_type} model",
        fingerprint=fingerprint(
            model.config, (signs_of(weight_of(layers, name)) for name in layer_matrices(model))
        ),
        shape=shape_of(model.config),
        embeddings=embeddings_fingerprint(model.config, embeddings),
        quantized=getattr(model, "is_quantized", False),
        sample=joined(values_of(_plain(layers, name, model.dtype)) for name in sampled_tensors(model)),
        settings=settings_of(model.config),
        adapters=adapters_in_use(model),
    )


def numerics(model: PreTrainedModel) -> str:
    """Its dtype and RoPE, as files have stated them since the first release."""
    return f"{model.dtype}, RoPE {json.dumps(rope_settings(model.config), sort_keys=True)}"


def adapters_in_use(model: PreTrainedModel) -> str:
    """Empty for a plain model. PEFT switches and scales its adapters without changing a weight."""
    layers = (each for each in model.modules() if "base_layer" in each._modules)
    states = [
        (each.active_adapters, each.disable_adapters, getattr(each, "scaling", None)) for each in layers
    ]
    return hashlib.sha256(repr(states).encode()).hexdigest()[:12] if states else ""


def generation_settings(model: PreTrainedModel) -> dict[str, Any]:
    """Return how it samples and where it stops, unless told otherwise."""
    given = model.generation_config.to_diff_dict()
    return {name: value for name, value in given.items() if not name.startswith(_BOOKKEEPING)}


def settings_of(config: PretrainedConfig) -> dict[str, Any]:
    text = json.dumps(config.get_text_config().to_dict(), default=str)
    # Files store an infinity, such as Mamba's time_step_limit, as null.
    settings = json.loads(text, parse_constant=lambda _: None)
    return {
        name: value
        for name, value in settings.items()
        if not name.startswith(_BOOKKEEPING) and not name.endswith(("_token_id", "dropout", "pdrop"))
    }


def layer_matrices(model: PreTrainedModel) -> list[str]:
    return [name for name, each in model.get_decoder().layers.named_parameters() if each.ndim == 2]


def sampled_tensors(model: PreTrainedModel) -> list[str]:
    """The layers' matrices and norms. Experts are left out, since each way of quantizing stores them differently."""
    tensors = model.get_decoder().layers.named_parameters()
    return [name for name, each in tensors if name.endswith(".weight") and each.ndim <= 2]


def signs_of(matrix: Tensor) -> bytes:
    if matrix.dtype == torch.uint8:
        # Two codes a byte, which bitsandbytes may rearrange at any call. So they are only counted.
        counts = matrix.data.flatten().bincount(minlength=256).view(16, 16).cpu()
        return (counts.sum(0) + counts.sum(1)).numpy().tobytes()
    return numpy.packbits(matrix.detach().flatten()[:_SIGNS].float().signbit().cpu().numpy()).tobytes()


def values_of(weight: Tensor) -> bytes:
    """The start of a vector, or of a matrix's diagonal."""
    first = (weight.diagonal() if weight.ndim == 2 else weight).detach()[:SAMPLED].float().cpu()
    return nn.functional.pad(first, (0, SAMPLED - len(first))).numpy().astype("<f2").tobytes()


def joined(values: Iterable[bytes]) -> str:
    return base64.b64encode(b"".join(values)).decode()


def fingerprint(config: PretrainedConfig, signs: Iterable[bytes]) -> str:
    return hashlib.sha256(config.get_text_config().model_type.encode() + b"".join(signs)).hexdigest()[:16]


def embeddings_fingerprint(config: PretrainedConfig, embeddings: Tensor) -> str:
    """From all over the vocabulary: its first tokens are special ones, which training may never see."""
    return fingerprint(config, [signs_of(embeddings[:: -(-len(embeddings) // _SIGNS), 0])])


@torch.no_grad()
def _plain(layers: nn.Module, name: str, dtype: torch.dtype) -> Tensor:
    """A weight. Of a quantized layer, the first columns of the matrix that it multiplies by, however it stores that."""
    weight = weight_of(layers, name)
    linear = layers.get_submodule(name.rpartition(".")[0])
    if not isinstance(linear, nn.Linear) or (weight.is_floating_point() and weight.element_size() > 1):
        return weight
    units = torch.eye(SAMPLED + 1, linear.in_features, dtype=dtype, device=weight.device)
    units[-1] = 0
    outputs = linear.forward(units).float()
    return outputs[:-1] - outputs[-1]


def _all_bits_of(weight: Tensor) -> bytes:
    """Sums of bit patterns are exact on every device, and far quicker than copying gigabytes to a hash."""
    if weight.dtype == torch.uint8:
        return signs_of(weight)
    bits = weight.data.view(_INTEGERS[weight.element_size()])
    bits = bits.reshape(-1, bits.shape[-1] if bits.ndim else 1)
    # The sums wrap round, and so could miss a change to every weight. The first row shows that.
    parts = bits.sum(0, dtype=bits.dtype), bits.sum(1, dtype=bits.dtype), bits[0]
    return torch.cat(parts).cpu().numpy().tobytes()
