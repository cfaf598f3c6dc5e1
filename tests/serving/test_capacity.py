"""How many requests a server takes on a GPU. vLLM is told of a card, and makes its configuration for it."""

import logging

import pytest
import torch
from serving.harness import needs_vllm

from kvpop import KvpopError
from kvpop.hf.shapes import random_config
from kvpop.serving.capacity import Demand, weight_bytes
from kvpop.serving.offline import plain_refusals
from kvpop.serving.settings import ServerConfig, Service

CARD = 80 * 2**30
QWEN3_4B = random_config("random:qwen3-4b")
WEIGHTS = 2 * 4_022_468_096
# This test's assumption, not a measurement: vLLM takes its smaller share of a card, and 4 GB go to other things.
FOR_PAGES = int(0.92 * CARD) - WEIGHTS - 4 * 10**9


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Makes vLLM's configuration for Qwen3-4B's shape, as `vllm serve` or `LLM` does on the given card."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    QWEN3_4B.save_pretrained(tmp_path)
    platform = type(current_platform)
    batch_defaults = EngineArgs.get_batch_defaults

    def defaults_of_a_gpu(world_size):
        with monkeypatch.context() as patch:
            patch.setattr(platform, "is_cpu", lambda _: False)
            return batch_defaults(world_size)

    monkeypatch.setattr(EngineArgs, "get_batch_defaults", staticmethod(defaults_of_a_gpu))
    monkeypatch.setattr(platform, "support_static_graph_mode", classmethod(lambda _: True))

    def configure(settings, card="H100", memory=CARD, entrance="OPENAI_API_SERVER", **arguments):
        monkeypatch.setattr(platform, "get_device_name", classmethod(lambda *_: f"NVIDIA {card}"))
        monkeypatch.setattr(platform, "get_device_total_memory", classmethod(lambda *_: memory))
        overrides = ServerConfig(**{"policy": "streaming", **settings}).overrides()
        engine = EngineArgs(
            str(tmp_path), dtype="bfloat16", skip_tokenizer_init=True, hf_overrides=overrides, **arguments
        )
        with plain_refusals():
            return engine.create_engine_config(UsageContext[entrance])

    return configure


def page_bytes(config):
    return Service.of(config.model_config).layout().nbytes


def graphs_and_pages(config, support="UNIFORM_SINGLE_TOKEN_DECODE"):
    """What vLLM decides after loading the model, once it has counted the pages: its graphs, and that count."""
    from vllm.config import CompilationConfig, CompilationMode, CUDAGraphMode
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, MambaSpec

    page = MambaSpec(shapes=((page_bytes(config),),), dtypes=(torch.uint8,), block_size=1)
    group = KVCacheGroup({"pages": page}, manager_config=None, block_size=1)
    pages = KVCacheConfig(FOR_PAGES // page.page_size_bytes, [], [group])
    on_a_gpu = CompilationConfig(
        mode=CompilationMode.VLLM_COMPILE,
        cudagraph_mode=CUDAGraphMode.FULL_AND_PIECEWISE,
        splitting_ops=config.compilation_config.splitting_ops,
    )
    mode = on_a_gpu.resolve_cudagraph_mode_and_sizes(
        AttentionCGSupport[support],
        "KVPOP",
        kv_cache_config=pages,
        max_num_reqs=config.scheduler_config.max_num_seqs,
    )
    return mode, pages.num_blocks


def check_as_vllm_does(config):
    mode, pages = graphs_and_pages(config)
    assert mode.has_full_cudagraphs()
    return pages


def test_weights_are_counted_from_the_configuration():
    assert weight_bytes(QWEN3_4B, torch.bfloat16) == WEIGHTS
    assert 0.5 * WEIGHTS < weight_bytes(QWEN3_4B, torch.bfloat16, quantized=True) < 0.6 * WEIGHTS


def test_ranks_share_a_page():
    service = Service(ServerConfig(policy="streaming", budget=256), QWEN3_4B, torch.bfloat16)
    alone = Demand.of(service, ranks=1)
    memory = 11 * alone.page
    assert alone.requests_in(memory) == 10
    assert Demand.of(service, ranks=2).requests_in(memory) == 21


@needs_vllm
@pytest.mark.parametrize("slots", [256, 512, 1024, 2048, 4096])
@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize(("card", "default"), [("H100", 1024), ("A100", 256)])
def test_default_flags_pass_vllms_check_and_use_most_pages(configure, card, default, bits, slots):
    for entrance in ("OPENAI_API_SERVER", "LLM_CLASS"):
        config = configure({"budget": slots, "bits": bits}, card, entrance=entrance)
        pages = check_as_vllm_does(config)
        requests = config.scheduler_config.max_num_seqs
        print(f"{card}, {entrance}: {pages} pages of {page_bytes(config) / 1e6:.0f} MB, {requests} requests")
        assert 0.85 * min(pages, default) < requests <= default


@needs_vllm
def test_a_given_limit_stays_even_if_vllm_will_refuse_it(configure):
    config = configure({"budget": 2048}, max_num_seqs=256)
    assert config.scheduler_config.max_num_seqs == 256
    with pytest.raises(ValueError, match="exceeds available Mamba cache"):
        check_as_vllm_does(config)


@needs_vllm
@pytest.mark.parametrize(
    "arguments",
    [{"performance_mode": "throughput"}, {"max_num_batched_tokens": 512}, {"entrance": "ENGINE_CONTEXT"}],
)
def test_vllms_other_defaults_are_lowered_too(configure, arguments):
    config = configure({"budget": 4096}, **arguments)
    assert config.scheduler_config.max_num_seqs < check_as_vllm_does(config)


@needs_vllm
def test_the_limit_follows_the_memory_that_vllm_is_given(configure):
    def requests(**arguments):
        return configure({"budget": 2048}, **arguments).scheduler_config.max_num_seqs

    page = page_bytes(configure({"budget": 2048}))
    assert requests(kv_cache_memory_bytes=21 * page) == 20
    assert requests(num_gpu_blocks_override=8) == 7
    assert requests(gpu_memory_utilization=0.5) < (CARD / 2 - WEIGHTS) / page < requests()
    assert requests(enforce_eager=True) == 1024


@needs_vllm
def test_the_log_has_the_new_limit(configure, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    config = configure({"budget": 2048})
    assert f"default of 1024 to {config.scheduler_config.max_num_seqs}," in caplog.text


@needs_vllm
@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ({"memory": 8 * 2**30}, "--tensor-parallel-size"),
        ({"kv_cache_memory_bytes": 2**30}, "raise --kv-cache-memory-bytes"),
    ],
)
def test_a_page_that_does_not_fit_is_refused(configure, arguments, fix):
    with pytest.raises(KvpopError, match=f"Not even one request fits.*Lower --budget.*{fix}"):
        configure({"budget": 4096}, **arguments)


@needs_vllm
def test_a_baseline_with_an_interval_has_graphs_between_its_attention_layers(configure):
    mode, _ = graphs_and_pages(configure({"policy": "snapkv", "budget": 256}), support="NEVER")
    assert mode.name == "PIECEWISE"
