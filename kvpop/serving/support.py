"""Which models the server takes. This file needs no vLLM."""

from transformers import PretrainedConfig

from kvpop.hf.configs import shape_of

# vLLM runs any other family through transformers' own code, but not one with recurrent layers or borrowed keys.
OWN_CLASSES = frozenset(
    {
        *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"),
        *("granitemoehybrid", "nemotron_h", "falcon_h1"),
        "gemma4_text",
    }
)


def refusal(config: PretrainedConfig) -> str | None:
    """Say why a model that `attach` takes cannot be served, or return None if it can."""
    shape = shape_of(config)
    family = config.get_text_config().model_type
    if (shape.linear or shape.lenders) and family not in OWN_CLASSES:
        what = "recurrent layers" if shape.linear else "layers that borrow keys"
        return f"vLLM has no code for the {what} of a model of type {family}. Run it with kvpop.attach."
    return None
