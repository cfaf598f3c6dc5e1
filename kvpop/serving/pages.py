"""The engine in vLLM's memory. vLLM takes a page for the state of one recurrent layer, and schedules it as such."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from kvpop.cache import Batch, Engine, Pool, build_engine
from kvpop.kernels import Attention, Requests
from kvpop.serving.settings import Service
from kvpop.serving.sharding import OwnHeads

LAYER = "kvpop.pages"


class Pages(nn.Module, MambaBase):
    """The only layer that asks vLLM for memory: one block of bytes for each request."""

    mamba_type = MambaAttentionBackendEnum.CUSTOM
    engine: Engine

    def __init__(self, config: VllmConfig, service: Service, attention: list[Attention]) -> None:
        super().__init__()
        rank = get_tensor_model_parallel_rank()
        ranks = config.parallel_config.tensor_parallel_size
        specs = [service.layout(each, ranks) for each in range(ranks)]
        self.service = service
        self.attention = attention
        self.spec = specs[rank]
        # vLLM wants one size of block on all ranks.
        self.nbytes = max(spec.nbytes for spec in specs)
        self.policy = OwnHeads(service, rank, ranks) if ranks > 1 else service.policy
        config.compilation_config.static_forward_context[LAYER] = self

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        return ((self.nbytes,),)

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return (torch.uint8,)

    def get_attn_backend(self) -> type[AttentionBackend]:
        return PagesBackend

    @property
    def kv_cache(self) -> Sequence[Tensor]:
        """On a GPU, vLLM sets this for a trial, empties it, sets it for good, and extends it after capturing graphs."""
        return (self.engine.pool.pages,)

    @kv_cache.setter
    def kv_cache(self, states: Sequence[Tensor]) -> None:
        if hasattr(self, "engine"):
            self.engine.move(states[0] if states else torch.empty(0))
        elif states:
            # The rules are those of whole layers, so all ranks score a layer if any of them has to.
            pool = Pool(self.spec, states[0])
            self.engine = build_engine(pool, self.policy, self.service.rules, self.attention)


class BatchBuilder(AttentionMetadataBuilder):
    """Turns vLLM's account of a step into a `Batch`, on the device and at one address, which a CUDA graph needs."""

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._service: Service = vllm_config.compilation_config.static_forward_context[LAYER].service
        padded = vllm_config.compilation_config.max_cudagraph_capture_size or 0
        rows = max(vllm_config.scheduler_config.max_num_seqs, padded)
        self._table = Requests.idle(rows, device).table

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> AttentionCGSupport:
        static = vllm_config.compilation_config.static_forward_context[LAYER].policy.eviction.steady
        return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE if static else AttentionCGSupport.NEVER

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        call = common_attn_metadata
        rows = call.num_reqs
        caching = self.vllm_config.cache_config.enable_prefix_caching
        lengths = call.seq_lens[:rows]
        blocks = mamba_get_block_table_tensor(
            call.block_table_tensor[:rows], lengths, self.kv_cache_spec, caching, 0
        )
        count = call.query_start_loc[: rows + 1].diff()
        host_counts = call.query_start_loc_cpu[: rows + 1].diff().tolist()
        requests = Requests.of(
            page=blocks[:, 0],
            start=call.query_start_loc[:rows],
            count=count,
            seen=lengths - count,
            protected=self._protected(call),
            longest=max(host_counts, default=1),
        )
        # Page 0 is nobody's. Rows that only fill a graph's batch point there, and are left alone.
        real = (requests.page > 0) & (count > 0)
        table = self._table[:rows].copy_(requests.table * real[:, None])
        return Batch.of(requests._replace(table=table), host_counts)

    def _protected(self, call: CommonAttentionMetadata) -> Tensor:
        service = self._service
        prompts = call.rswa_prefix_lens
        protected = torch.full_like(call.seq_lens[: call.num_reqs], service.budget.protected(0))
        # A warm-up has no prompts, and a graph's batch has more rows than prompts.
        if service.protects_prompts and prompts is not None:
            protected[: len(prompts)] = prompts.clamp(service.budget.sinks, service.longest_prompt)
        return protected


class PagesBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "KVPOP"

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True
