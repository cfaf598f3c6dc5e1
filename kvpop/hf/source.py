"""The model that a workflow runs, which its caller may have named or loaded."""

import os
from functools import cached_property
from typing import TypeAlias

import torch
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from kvpop.errors import KvpopError
from kvpop.hf.configs import trained_length
from kvpop.hf.models import load_config, load_model, load_tokenizer, usual_dtype
from kvpop.hf.spec import model_spec
from kvpop.hf.wrappers import unwrapped

ModelLike: TypeAlias = str | os.PathLike[str] | PreTrainedModel


class ModelSource:
    """Nothing is read until it is asked for."""

    def __init__(self, model: ModelLike, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        self.loaded = None if isinstance(model, str | os.PathLike) else unwrapped(model)
        self.name: str = os.fspath(model) if self.loaded is None else self.loaded.config.name_or_path
        self._tokenizer = tokenizer

    def check(self) -> None:
        """Refuse a model that is not supported, before its weights load."""
        model_spec(self.config)

    def check_length(self, tokens: int, fix: str = "Lower length to that.") -> None:
        """Refuse a text that the dense model, which every measure rests on, was not trained to read."""
        if tokens > (longest := trained_length(self.config)):
            raise KvpopError(
                f"A text of {tokens} tokens is too long: the dense model is sound only for {longest} tokens. {fix}"
            )

    def check_repeatable(self) -> None:
        if self.loaded and any(module.training for module in self.loaded.modules()):
            raise KvpopError(
                "This model is in training mode, so dropout could change its results. Call model.eval()."
            )

    @cached_property
    def config(self) -> PretrainedConfig:
        return load_config(self.name) if self.loaded is None else self.loaded.config

    @cached_property
    def model(self) -> PreTrainedModel:
        """One that was named goes to a GPU, if there is one."""
        device = "cuda" if torch.cuda.is_available() else "cpu"
        return self.loaded or load_model(self.name, usual_dtype(device), device)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self._tokenizer is None and not self.name:
            raise KvpopError("This model has no name to find its tokenizer by. Pass tokenizer=.")
        return load_tokenizer(self.name) if self._tokenizer is None else self._tokenizer
