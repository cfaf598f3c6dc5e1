"""Lowers vLLM's default `max_num_seqs` to the requests whose pages fit."""

from typing import Any

from vllm.config import CUDAGraphMode, SchedulerConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.transformers_utils.config import get_safetensors_params_metadata

from kvpop.serving.capacity import Demand, estimate_requests, weight_bytes
from kvpop.serving.settings import Service
from kvpop.serving.weights import is_quantized

_HF_NAMES = ("model.", "lm_head.", "backbone.", "language_model.")


def fit_requests(config: Any, service: Service) -> None:
    """Call this before vLLM chooses the sizes of its CUDA graphs, which follow from `max_num_seqs`."""
    scheduler = config.scheduler_config
    ranks = config.parallel_config.tensor_parallel_size
    demand = Demand.of(service, ranks)
    requests, source = _count_requests(config, service, demand)
    if requests is None or requests >= scheduler.max_num_seqs:
        return
    # Without graphs, vLLM admits requests as long as it has pages, which is better than any estimate.
    if not _captures_graphs(config) or not _is_default(config):
        return
    init_logger("vllm.kvpop").info(
        "kvpop: lowered max_num_seqs from vLLM's default of %d to %d, the requests whose pages of %.2f MB fit "
        "in %s. To choose it yourself, give --max-num-seqs another number.",
        scheduler.max_num_seqs,
        requests,
        demand.page / 1e6,
        source,
    )
    scheduler.max_num_seqs = requests
    if scheduler.max_num_active_seqs is not None:
        scheduler.max_num_active_seqs = min(scheduler.max_num_active_seqs, requests)
    # vLLM's warm-up shares this many tokens among the requests, and none may pass the longest length.
    most_tokens = requests * config.model_config.max_model_len
    scheduler.max_num_batched_tokens = min(scheduler.max_num_batched_tokens, most_tokens)


def _captures_graphs(config: Any) -> bool:
    return (
        current_platform.support_static_graph_mode()
        and not config.model_config.enforce_eager
        and config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
    )


def _is_default(config: Any) -> bool:
    """Whether `max_num_seqs` is a default of vLLM's for this GPU. vLLM keeps no record of whether it was given."""
    scheduler = config.scheduler_config
    _, by_entrance = EngineArgs.get_batch_defaults(config.parallel_config.world_size)
    factor = 2 if config.performance_mode == "throughput" else 1
    return any(
        scheduler.max_num_seqs == min(factor * default, scheduler.max_num_batched_tokens)
        for default in (*by_entrance.values(), SchedulerConfig.DEFAULT_MAX_NUM_SEQS)
    )


def _gpu_memory() -> int | None:
    """The bytes of the first GPU. None on a CPU, or if only the workers can see a GPU, as under Ray."""
    if not current_platform.support_static_graph_mode():
        return None
    try:
        return int(current_platform.get_device_total_memory())
    except Exception:
        # Each platform's driver has errors of its own.
        return None


def _count_requests(config: Any, service: Service, demand: Demand) -> tuple[int | None, str]:
    """How many requests fit, if that can be known, and in what. Raises if it is certain that none does."""
    cache = config.cache_config
    if cache.num_gpu_blocks_override is not None:
        memory = cache.num_gpu_blocks_override * demand.page
        flag = "--num-gpu-blocks-override"
    elif cache.kv_cache_memory_bytes:
        memory = cache.kv_cache_memory_bytes
        flag = "--kv-cache-memory-bytes"
    else:
        return _estimate_for_gpu(config, service, demand), "the GPU by a cautious estimate"
    demand.check_one_fits(memory, flag, f"raise {flag}")
    return demand.requests_in(memory), flag


def _estimate_for_gpu(config: Any, service: Service, demand: Demand) -> int | None:
    total = _gpu_memory()
    if total is None:
        return None
    cache = config.cache_config
    weights, exact = _weights_on_a_gpu(config, service)
    allowed = int(total * (cache.gpu_memory_utilization or 1))
    demand.check_one_fits(
        allowed - weights if exact else allowed,
        f"a GPU with {allowed / 1e9:.1f} GB for vLLM and {weights / 1e9:.1f} GB of weights",
        "raise --gpu-memory-utilization or --tensor-parallel-size",
    )
    # By default vLLM takes the whole GPU, but falls back to this share on some drivers.
    share = cache.gpu_memory_utilization or cache.DEFAULT_GPU_MEMORY_UTILIZATION
    return estimate_requests(
        demand,
        service.config,
        gpu_memory=total,
        left=int(total * share) - weights,
        step_tokens=config.scheduler_config.max_num_batched_tokens,
        dtype=config.model_config.dtype,
    )


def _weights_on_a_gpu(config: Any, service: Service) -> tuple[int, bool]:
    """The bytes of one rank's weights and scorers, and whether that is exact. If not, they may well take less."""
    model = config.model_config
    offload = config.offload_config
    stored = _checkpoint_bytes(model) if is_quantized(service.config) else 0
    quantized = model.quantization is not None
    weights = stored or weight_bytes(service.config, model.dtype, quantized)
    weights //= config.parallel_config.tensor_parallel_size
    weights = max(0, weights - int(offload.uva.cpu_offload_gb * 2**30))
    if export := service.loaded.export:
        weights += sum(each.nbytes for each in export.scorer.parameters())
    exact = (stored > 0 or not quantized) and not offload.prefetch.offload_group_size
    return weights, exact


def _checkpoint_bytes(model: Any) -> int:
    """The size of a checkpoint's tensors, from its files' headers. 0 if it has none to read."""
    tensors = get_safetensors_params_metadata(model.model, revision=model.revision)
    # Mistral's repositories hold each weight a second time, under another name.
    ranges = [each["data_offsets"] for name, each in tensors.items() if name.startswith(_HF_NAMES)]
    return sum(end - start for start, end in ranges)
