"""The plugin for vLLM. vLLM imports this file in each of its processes, so the rest loads only when it is asked for."""

import os
from importlib.metadata import PackageNotFoundError, version

from kvpop.errors import KvpopError

ARCHITECTURE = "KvpopForCausalLM"
NAME = "kvpop"
TESTED_VLLM = "0.36.0"


def check_vllm() -> None:
    """vLLM changes its cache's interface between releases, and a near miss could give wrong tokens quietly."""
    try:
        installed = version("vllm").partition("+")[0]
    except PackageNotFoundError as error:
        raise KvpopError(
            f"This needs vLLM. With a GPU, run: pip install vllm=={TESTED_VLLM}\n"
            "Without one: python -m kvpop.serving.cpu"
        ) from error
    if installed != TESTED_VLLM:
        raise KvpopError(
            f"kvpop has been tested with vLLM {TESTED_VLLM}, and {installed} is installed. "
            f"Run: pip install vllm=={TESTED_VLLM}"
        )


def check_plugin() -> None:
    """Given an architecture that it does not know, vLLM would serve the plain model."""
    check_vllm()
    from vllm import ModelRegistry
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    if ARCHITECTURE not in ModelRegistry.get_supported_archs():
        raise KvpopError(
            f"vLLM has not loaded kvpop's plugin. Install kvpop with pip, and if VLLM_PLUGINS is set, add {NAME} to it."
        )


def opt_out_of_usage_stats() -> None:
    """Stops vLLM and its workers from sending usage statistics, unless the user has set VLLM_NO_USAGE_STATS=0."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")


def register() -> None:
    """vLLM's entry point. It adds to vLLM's tables, and changes nothing for a model without kvpop's settings."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    from kvpop.serving.startup import NotDense, Startup

    if ARCHITECTURE in MODELS_CONFIG_MAP:
        return
    for architecture in ModelRegistry.get_supported_archs():
        MODELS_CONFIG_MAP[architecture] = NotDense(MODELS_CONFIG_MAP.get(architecture))
    MODELS_CONFIG_MAP[ARCHITECTURE] = Startup
    try:
        check_vllm()
    except KvpopError:
        # Other models must go on working. Ours gets a stand-in, so that `Startup` is reached and says why not.
        ModelRegistry.register_model(
            ARCHITECTURE, "vllm.model_executor.models.transformers:TransformersForCausalLM"
        )
        return
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers.registry import TokenizerRegistry

    ModelRegistry.register_model(ARCHITECTURE, f"kvpop.serving.model:{ARCHITECTURE}")
    TokenizerRegistry.register(NAME, "vllm.tokenizers.hf", "CachedHfTokenizer")
    RENDERER_REGISTRY.register(NAME, "kvpop.serving.prompts", "PromptCheckingRenderer")
