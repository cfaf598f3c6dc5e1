"""A served model's configuration, as `attach` would see it. This file needs no vLLM."""

from typing import Any

from transformers import AutoConfig, PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kvpop.errors import KvpopError, headline
from kvpop.serving import NAME

_OURS = ("architectures", NAME, "model_max_length")


def stored_config(model: Any) -> PretrainedConfig:
    """Read the one of vLLM's `ModelConfig` again, with the user's overrides. vLLM has edited its own copy."""
    source = model.hf_config_path or model.model
    try:
        stored, _ = PretrainedConfig.get_config_dict(source, revision=model.revision, token=model.hf_token)
        overrides = {name: value for name, value in model.hf_overrides.items() if name not in _OURS}
        config = AutoConfig.for_model(**_overridden(stored, overrides))
    except (OSError, TypeError, ValueError) as error:
        raise KvpopError(
            f"kvpop serves models whose config.json transformers can read without code of their own, and cannot read "
            f"that of {source}. {headline(error)}"
        ) from error
    config.name_or_path = model.model
    return config


def text_architectures(config: PretrainedConfig) -> list[str]:
    """Return the names by which vLLM may know the class that reads and writes the model's text."""
    text = config.get_text_config()
    stated = (config.architectures or []) if text is config else []
    usual = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(text.model_type)
    return [
        name
        for name in dict.fromkeys([*stated, usual])
        if name and name.endswith(("ForCausalLM", "LMHeadModel"))
    ]


def _overridden(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """As in vLLM, a part's own config is updated, and any other value is replaced."""
    merged = dict(settings)
    for name, value in overrides.items():
        is_part = name.endswith("_config") and name != "quantization_config" and isinstance(value, dict)
        merged[name] = _overridden(settings.get(name) or {}, value) if is_part else value
    return merged
