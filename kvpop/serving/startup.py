"""Checks and completes vLLM's configuration, before any worker starts."""

from typing import Any

from kvpop.errors import KvpopError
from kvpop.serving import ARCHITECTURE, NAME, check_vllm

ATTENTION_OPERATOR = "kvpop::serve"
_SCHEDULERS = {
    True: "kvpop.serving.scheduler.reusing_scheduler",
    False: "kvpop.serving.scheduler.forgetting_scheduler",
}
# A page suits any length, but vLLM wants a limit, and keeps room for that many token ids of each request.
_DEFAULT_LENGTH = 131_072
# These hand the model each weight under its own name. Others copy vLLM's fused tensors into place.
_NAMED_WEIGHTS = ("hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "pt", "npcache")


class Startup:
    """vLLM calls these two for a model of our architecture. They import late, so that other models pay nothing."""

    @staticmethod
    def verify_and_update_model_config(model: Any) -> None:
        check_vllm()
        from kvpop.hf.configs import rope_limit, trained_length
        from kvpop.serving.settings import Service
        from kvpop.serving.weights import check_tuning

        _ignore_quantized_kv_cache(model.hf_config)
        _use_text_positions(model.hf_text_config)
        service = Service.of(model)
        check_tuning(service)
        _own_checks(service).verify_and_update_model_config(model)
        _name_own_class(model, service)
        limit = rope_limit(service.config)
        if model.original_max_model_len in (None, -1):
            model.max_model_len = limit or max(_DEFAULT_LENGTH, trained_length(service.config))
        if limit is not None and model.max_model_len > limit:
            raise KvpopError(
                f"This model changes its RoPE frequencies after {limit} tokens, and cached keys cannot follow. "
                f"Pass --max-model-len {limit}."
            )
        if "model_max_length" in model.hf_overrides:
            # It has got the length past vLLM's check. Some classes would now make a RoPE table of that many rows.
            model.hf_config.model_max_length = max(model.max_model_len, trained_length(service.config))
        if service.protects_prompts:
            _measure_prompts(model)

    @staticmethod
    def verify_and_update_config(config: Any) -> None:
        from kvpop.serving.concurrency import fit_requests
        from kvpop.serving.metrics import announce
        from kvpop.serving.settings import Service

        model = config.model_config
        cache = config.cache_config
        compilation = config.compilation_config
        if config.load_config.load_format == "auto":
            # vLLM would prefer Mistral's own files, whose weights have other names.
            config.load_config.load_format = "hf"
        if cache.cache_dtype == str(model.dtype).removeprefix("torch."):
            # That is what a page holds anyway, and the usual way to overrule a checkpoint's FP8 cache.
            cache.cache_dtype = "auto"
        service = Service.of(model)
        _refuse_conflicts(config, service)
        fit_requests(config, service)
        _own_checks(service).verify_and_update_config(config)
        _choose_graphs(compilation, service)
        announce()
        config.scheduler_config.scheduler_cls = _SCHEDULERS[cache.enable_prefix_caching]
        # Only then do vLLM's recurrent layers pick their column out of the block table.
        cache.enable_prefix_caching |= service.shape.linear is not None
        # One block for a request of any length.
        cache.block_size = cache.mamba_block_size = model.max_model_len
        if compilation.splitting_ops is None:
            # vLLM's own list has a hybrid's recurrent operators, which must stay outside the graphs too.
            compilation.splitting_ops = [*compilation._attention_ops, ATTENTION_OPERATOR]
        elif compilation.splitting_ops and ATTENTION_OPERATOR not in compilation.splitting_ops:
            compilation.splitting_ops.append(ATTENTION_OPERATOR)


class NotDense:
    """Stands before the `own` checks of one of vLLM's classes, which it would take in place of ours."""

    def __init__(self, own: Any) -> None:
        from vllm.model_executor.models.config import VerifyAndUpdateConfig

        self.own = own or VerifyAndUpdateConfig

    def verify_and_update_model_config(self, model: Any) -> None:
        if isinstance(model.hf_overrides, dict) and NAME in model.hf_overrides:
            raise KvpopError(
                f"vLLM chose {model.architecture}, which would ignore kvpop's settings and keep every token. Leave "
                f'out --model-impl, and have "architectures": ["{ARCHITECTURE}"] in hf_overrides.'
            )
        self.own.verify_and_update_model_config(model)

    def verify_and_update_config(self, config: Any) -> None:
        self.own.verify_and_update_config(config)

    def __eq__(self, other: object) -> bool:
        # vLLM tells some families by their entry in its table.
        return other is self or other is self.own

    def __hash__(self) -> int:
        return hash(self.own)


def _own_checks(service: Any) -> Any:
    """Return what vLLM would run for the model without kvpop, which sets such things as its reasoning parser."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    from kvpop.serving.configs import text_architectures

    entries = (MODELS_CONFIG_MAP.get(name) for name in text_architectures(service.config))
    return next((entry for entry in entries if isinstance(entry, NotDense)), NotDense(None)).own


def _uncompiled(service: Any) -> set[str]:
    """Return those of the model's classes that vLLM does not compile here. It would give them breakable graphs."""
    from vllm.config.vllm import default_breakable_cudagraph_architectures

    from kvpop.serving.configs import text_architectures

    return set(text_architectures(service.config)) & default_breakable_cudagraph_architectures()


def _name_own_class(model: Any, service: Any) -> None:
    """vLLM looks for that name too, as to keep Gemma 4's special tokens in a reply."""
    from kvpop.serving.configs import text_architectures

    if not _uncompiled(service):
        model.hf_config.architectures = [ARCHITECTURE, *text_architectures(service.config)]


def _choose_graphs(compilation: Any, service: Any) -> None:
    """A class that is not compiled can have graphs only for steps without a prompt."""
    from vllm.config import CUDAGraphMode

    if _uncompiled(service) and compilation.cudagraph_mode is None:
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY


def _use_text_positions(text_config: Any) -> None:
    """A model that also reads images may give each token three positions. In text they are all the same."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    rope.pop("mrope_section", None)
    rope.pop("mrope_interleaved", None)


def _ignore_quantized_kv_cache(hf_config: Any) -> None:
    """Drops a checkpoint's wish for a quantized KV cache, which vLLM would pass on as if the user had given it."""
    declared = getattr(hf_config, "quantization_config", None) or {}
    # ModelOpt's older files nest their settings.
    for section in (declared, declared.get("quantization") or {}):
        for name in section.keys() & {"kv_cache_scheme", "kv_cache_quant_algo"}:
            section[name] = None


def _measure_prompts(model: Any) -> None:
    from vllm import envs

    if (
        model.tokenizer_mode not in ("auto", "hf", NAME)
        or model.enable_prompt_embeds
        or envs.VLLM_USE_RUST_FRONTEND
    ):
        raise KvpopError(
            "A protected prompt must be measured as it arrives, and --tokenizer-mode, --enable-prompt-embeds and "
            "VLLM_USE_RUST_FRONTEND go round that. Leave them out, or set protect_prompt to false or a count."
        )
    model.tokenizer_mode = NAME


def _refuse_conflicts(config: Any, service: Any) -> None:
    from vllm import envs

    model = config.model_config
    parallel = config.parallel_config
    splits_context = max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1
    other_weights = config.lora_config is not None and not service.settings.allow_other_weights
    # vLLM settles this only after our check, and has no public way to ask.
    breakable_graphs = config._maybe_enable_breakable_cudagraph()
    conflicts = {
        "Breakable CUDA graphs would replay a short prompt as a decoding step, and give wrong tokens. Set "
        "VLLM_USE_BREAKABLE_CUDAGRAPH=0, which also stops VLLM_BATCH_INVARIANT from turning them on.": (
            breakable_graphs
        ),
        "Speculative decoding takes tokens back, and an evicted token cannot return. Leave out "
        "--speculative-config.": config.speculative_config is not None,
        "kvpop splits a page only by KV head. Use --tensor-parallel-size in place of pipeline or context "
        "parallelism.": parallel.pipeline_parallel_size > 1 or splits_context,
        "kvpop scores all of a step's layers together, so it cannot run two half-batches in turn. Leave out "
        "--enable-dbo and --ubatch-size.": parallel.use_ubatching,
        "kvpop rounds keys and values in its own way. Give --bits 8 or 4 in place of --kv-cache-dtype.": (
            config.cache_config.cache_dtype != "auto"
        ),
        "kvpop's pages cannot be sent to another engine or offloaded. Leave out --kv-transfer-config and "
        "--kv-offloading-size.": config.kv_transfer_config is not None
        or config.cache_config.kv_offloading_size,
        "With VLLM_BATCH_INVARIANT, recurrent layers need chunks of set lengths, and a page may end anywhere. Unset "
        "it.": envs.VLLM_BATCH_INVARIANT and service.shape.linear,
        "kvpop's scheduler hands out the pages. Leave out --scheduler-cls.": (
            config.scheduler_config.scheduler_cls not in (None, *_SCHEDULERS.values())
        ),
        "Every layer must see all of a prompt's tokens. Leave out --kv-sharing-fast-prefill.": (
            config.cache_config.kv_sharing_fast_prefill
        ),
        "A sliding window is part of the model that kvpop reproduces. Leave out --disable-sliding-window.": (
            model.disable_sliding_window and any(service.shape.sliding_windows)
        ),
        "kvpop serves only text generation. Leave out --runner and --convert.": model.runner_type
        != "generate",
        "Scorers are checked against the model's weights as they load, and this --load-format goes round that. "
        "Leave it out.": service.loaded.exports and config.load_config.load_format not in _NAMED_WEIGHTS,
        "A baseline with an interval may compare a layer's heads, so it runs on one rank. Leave out "
        "--tensor-parallel-size.": service.policy.eviction.whole_layers and parallel.tensor_parallel_size > 1,
        "These scorers were not trained with the adapters that --enable-lora would add. Set allow_other_weights to "
        "use them anyway.": other_weights and service.loaded.exports,
    }
    for message, conflict in conflicts.items():
        if conflict:
            raise KvpopError(message)
