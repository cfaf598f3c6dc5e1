"""A model's weights on their way into vLLM, which fuses and shards them so that they cannot be read afterwards."""

import copy
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from kvpop.errors import KvpopError
from kvpop.hf import identity
from kvpop.hf.tuning import adapters
from kvpop.policy import ModelIdentity
from kvpop.serving.settings import Service


class Checkpoint:
    def __init__(self, service: Service) -> None:
        with torch.device("meta"):
            plain = AutoModelForCausalLM.from_config(copy.deepcopy(service.config))
        self._service = service
        self._matrices, self._sampled = (
            [f"model.layers.{name}" for name in names(plain)]
            for names in (identity.layer_matrices, identity.sampled_tensors)
        )

    def checked_and_tuned(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Holds the weights to those that the scorers were trained for, and applies any that the export brings."""
        service, export, signs, embeddings = self._service, self._service.loaded.export, {}, ""
        values = dict.fromkeys(self._sampled, b"")
        replaced = dict(export.weights) if export and export.config.tuning == "full" else {}
        adapted = adapters(export) if export else {}
        for name, weight in weights:
            if name in self._matrices:
                signs[name] = identity.signs_of(weight)
            if name in values:
                values[name] = identity.values_of(weight)
            if name == "model.embed_tokens.weight":
                embeddings = identity.embeddings_fingerprint(service.config, weight)
            if name in replaced and replaced[name].shape == weight.shape:
                weight = replaced.pop(name)
            elif name.endswith(".weight") and (pair := adapted.pop(name.removesuffix(".weight"), None)):
                weight = weight.float() + (pair[1].float() @ pair[0].float()).to(weight.device)
            yield name, weight
        found = ModelIdentity(
            name=service.config.name_or_path,
            fingerprint=identity.fingerprint(
                service.config, (signs.get(name, b"") for name in self._matrices)
            ),
            shape=service.shape,
            embeddings=embeddings,
            sample=identity.joined(values.values()),
            settings=identity.settings_of(service.config),
        )
        service.loaded.check_model(found, service.settings.allow_other_weights)
        tied = {"lm_head.weight"} if service.config.tie_word_embeddings else set()
        for name in {*replaced, *adapted} - tied:
            raise KvpopError(
                f"The export's {name} fits no weight of this model. Serve the plain, unquantised model."
            )
