"""The engine in vLLM's memory. vLLM takes a page for the state of one recurrent layer, and schedules it as such."""

from collections.abc import Callable, Sequence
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
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheGroup, KVCacheLayerConfig

from kvpop.cache import Batch, Engine, Pool, build_engine
from kvpop.kernels import Attention, Requests
from kvpop.serving.settings import Service
from kvpop.serving.sharding import OwnHeads

LAYER = "kvpop.pages"
_COLUMNS = 2
# A layer's number, its query, its keys and values unless it borrows that layer's, and its input, to its output.
Attend = Callable[[int, Tensor, Tensor | None, Tensor | None, Tensor | None], Tensor]


class Pages(nn.Module, MambaBase):
    """Asks vLLM for the memory of all the layers that attend: one block of bytes for each request."""

    mamba_type = MambaAttentionBackendEnum.CUSTOM
    engine: Engine
    attention: list[Attention]
    """How each layer attends. It is known once the weights have loaded."""
    probe: Attend | None = None
    """What the layers call in the engine's place, while the model is checked."""

    def __init__(self, config: VllmConfig, service: Service) -> None:
        super().__init__()
        rank = get_tensor_model_parallel_rank()
        ranks = config.parallel_config.tensor_parallel_size
        specs = [service.layout(each, ranks) for each in range(ranks)]
        self.service = service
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
        lengths = call.seq_lens[:rows]
        # As `LedgerManager.get_blocks` wrote them.
        page, protected = call.block_table_tensor[:rows, :_COLUMNS].unbind(1)
        count = call.query_start_loc[: rows + 1].diff()
        host_counts = call.query_start_loc_cpu[: rows + 1].diff().tolist()
        requests = Requests.of(
            page=page,
            start=call.query_start_loc[:rows],
            count=count,
            seen=lengths - count,
            # A warm-up's rows hold numbers of its own.
            protected=protected.clamp(self._service.budget.protected(0), self._service.most_protected),
            longest=max(host_counts, default=1),
        )
        # Page 0 is nobody's. Rows that only fill a graph's batch point there, and are left alone.
        real = (requests.page > 0) & (count > 0)
        table = self._table[:rows].copy_(requests.table * real[:, None])
        return Batch.of(requests._replace(table=table), host_counts)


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


class OnePageEach(MambaManager):
    """Tells vLLM what a request takes: one block, and a row of two columns in the block table."""

    @classmethod
    def max_allocated_blocks_per_request(cls, *_: Any, **__: Any) -> int:
        return 1

    @classmethod
    def max_num_blocks_per_req(cls, *_: Any, **__: Any) -> int:
        return _COLUMNS


def one_group(config: VllmConfig, layers: dict[str, KVCacheLayerConfig]) -> KVCacheGroup:
    """Put a hybrid's recurrent states and the slots under one block number. Apart, each is padded to the largest."""
    alignments = (layer.manager_config.params.prefill_chunk_alignment for layer in layers.values())
    manager = OnePageEach.config(
        enable_prefix_caching=config.cache_config.enable_prefix_caching,
        prefill_chunk_alignment=max(alignments),
    )
    # The slots come first, so that they are aligned whatever the sizes of the others.
    names = sorted(layers, key=lambda name: name != LAYER)
    return KVCacheGroup.from_layers({name: KVCacheLayerConfig(manager, layers[name].spec) for name in names})
