"""Refuses a protected prompt that does not fit, before it reaches the engine and the other requests."""

from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.renderers.hf import HfRenderer

from kvpop.errors import KvpopError
from kvpop.serving.settings import Service


class PromptCheckingRenderer(HfRenderer):
    def __init__(self, config: VllmConfig, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self._service = Service.of(config.model_config, tokenizer=tokenizer)
        self._service.check_marks()

    def validate_token_ids(self, token_ids: Sequence[int], *, parameter: str | None = None) -> None:
        super().validate_token_ids(token_ids, parameter=parameter)
        try:
            self._service.check_prompt(token_ids)
        except KvpopError as error:
            raise VLLMValidationError(str(error)) from error
