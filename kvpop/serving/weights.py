"""A model's weights on their way into vLLM, which fuses and shards them so that they cannot be read afterwards."""

import copy
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PretrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from kvpop.errors import KvpopError
from kvpop.hf import identity
from kvpop.hf.tuning import adapters
from kvpop.policy import ModelIdentity
from kvpop.serving.settings import Service

# A checkpoint has these for vLLM's own quantized attention, which is not in the model that we serve.
_KV_CACHE_SCALES = (
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".prob_scale",
    ".q_proj.output_scale",
    ".k_proj.output_scale",
    ".v_proj.output_scale",
    ".prob_output_scale",
    ".q_zero_point",
    ".k_zero_point",
    ".v_zero_point",
)


def is_quantized(config: PretrainedConfig) -> bool:
    """Whether the checkpoint is stored quantized. One that vLLM quantizes as it loads is not."""
    return bool(getattr(config, "quantization_config", None))


def check_tuning(service: Service) -> None:
    """Refuses to add an export's trained weights to quantized ones, which mean nothing without their scales."""
    export = service.loaded.export
    if export and export.weights and is_quantized(service.config):
        raise KvpopError(
            f"{service.settings.policy} also changes the model's weights, and those of {service.config.name_or_path} "
            "are quantized. Serve the unquantized model."
        )


class Checkpoint:
    """Knows which of a checkpoint's tensors identify its model."""

    def __init__(self, service: Service) -> None:
        with torch.device("meta"):
            plain = AutoModelForCausalLM.from_config(copy.deepcopy(service.config))
        self._service = service
        self._quantized = is_quantized(service.config)
        self._plain = plain
        self._state = dict(plain.state_dict())
        transforms = get_model_conversion_mapping(plain)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        names = {module: name for name, module in plain.named_modules()}
        layers = names[plain.get_decoder().layers]
        self._embeddings = f"{names[plain.get_input_embeddings()]}.weight"
        self._matrices = [f"{layers}.{name}" for name in identity.layer_matrices(plain)]
        self._sampled = [f"{layers}.{name}" for name in identity.sampled_tensors(plain)]
        if self._quantized:
            # Only its embeddings are compared: its matrices are codes, and AWQ and SmoothQuant rescale its norms.
            self._matrices = []
            self._sampled = []

    def checked_and_tuned(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Holds the weights to those that the scorers were trained for, and applies any that the export brings."""
        service = self._service
        export = service.loaded.export
        signs = dict.fromkeys(self._matrices, b"")
        values = dict.fromkeys(self._sampled, b"")
        embeddings = ""
        replaced = dict(export.weights) if export and export.config.tuning == "full" else {}
        adapted = adapters(export) if export else {}
        for stored_name, weight in weights:
            if stored_name.endswith(_KV_CACHE_SCALES):
                continue
            name = self._in_transformers(stored_name)
            if name in signs:
                signs[name] = identity.signs_of(weight)
            if name in values:
                values[name] = identity.values_of(weight)
            if name == self._embeddings:
                embeddings = identity.embeddings_fingerprint(service.config, weight)
            if name in replaced and replaced[name].shape == weight.shape:
                weight = replaced.pop(name)
            elif name.endswith(".weight") and (pair := adapted.pop(name.removesuffix(".weight"), None)):
                weight = weight.float() + (pair[1].float() @ pair[0].float()).to(weight.device)
            yield stored_name, weight
        found = ModelIdentity(
            name=service.config.name_or_path,
            fingerprint=identity.fingerprint(service.config, signs.values()),
            shape=service.shape,
            embeddings=embeddings,
            quantized=self._quantized,
            sample=identity.joined(values.values()),
            settings=identity.settings_of(service.config),
        )
        service.loaded.check_model(found, service.settings.allow_other_weights)
        tied = {"lm_head.weight"} if self._plain.all_tied_weights_keys else set()
        for name in {*replaced, *adapted} - tied:
            raise KvpopError(
                f"The export's {name} fits no weight of this model. Serve the plain, unquantised model."
            )

    def _in_transformers(self, stored_name: str) -> str:
        """Return the name that scorers and exports know a weight by. transformers renames some as it loads them."""
        prefix = self._plain.base_model_prefix
        return rename_source_key(stored_name, self._renamings, [], prefix, self._state)[0]
