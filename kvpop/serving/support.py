"""Which models the server takes. This file needs no vLLM."""

from transformers import PretrainedConfig

from kvpop.serving.settings import FAMILIES


def refusal(config: PretrainedConfig) -> str | None:
    """Say why the model of `config` cannot be served, or return None if it can."""
    if config.get_text_config() is not config:
        return "kvpop serves only text models, and this one also reads images. Use its text model."
    if config.model_type not in FAMILIES:
        return (
            f"kvpop has not been checked inside vLLM with models of type {config.model_type}, only with "
            f"{', '.join(FAMILIES)}. Run this one with kvpop.attach."
        )
    return None
