"""vLLM's scheduler, with a `Ledger` in charge of the pages."""

from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock, KVCacheBlockCopy
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from kvpop.hf.configs import trained_length
from kvpop.serving.history import Text
from kvpop.serving.ledger import Arrival, Ledger, Visit
from kvpop.serving.metrics import attach_counts
from kvpop.serving.settings import Service


def reusing_scheduler(**arguments: Any) -> Scheduler:
    """Stand where vLLM expects a class."""
    return _scheduler(reuses=True, **arguments)


def forgetting_scheduler(**arguments: Any) -> Scheduler:
    """The same without prefix caching."""
    return _scheduler(reuses=False, **arguments)


def _scheduler(vllm_config: VllmConfig, **arguments: Any) -> Scheduler:
    """Whether scheduling is asynchronous is settled only after kvpop has had to name a class."""
    kind = _AsyncPageScheduler if vllm_config.scheduler_config.async_scheduling else PageScheduler
    return kind(vllm_config=vllm_config, **arguments)


class PageScheduler(Scheduler):
    kv_cache_manager: "LedgerManager"

    def __init__(self, reuses: bool, **arguments: Any) -> None:
        super().__init__(**arguments)
        model = self.vllm_config.model_config
        self._service = Service.of(model, tokenizer=cached_tokenizer_from_config(model))
        self.kv_cache_manager = LedgerManager(self, reuses)
        self._page_bytes = self.kv_cache_config.kv_cache_groups[0].page_size_bytes
        self._log_capacity()

    def _mamba_block_aligned_split(
        self, request: Request, num_new_tokens: int, hit: int = 0, _external_hit: int = 0
    ) -> int:
        """Say how many of a request's tokens this step may read. With 0 it waits."""
        manager = self.kv_cache_manager
        visit = manager.ledger.visits.get(request.request_id)
        if visit is None:
            visit = manager.planned
            if manager.ledger.should_wait(visit):
                return 0
        return visit.until_snapshot(request.num_computed_tokens + hit, num_new_tokens)

    def _handle_stopped_request(self, request: Request) -> bool:
        """Say whether it has ended. A session of streamed input goes on, and takes back a running step."""
        takes_back = request.resumable and request.num_output_placeholders > 0
        has_ended = super()._handle_stopped_request(request)
        if takes_back:
            # A page cannot be wound back, so the session's text is read again.
            self.kv_cache_manager.ledger.release(request.request_id, None)
            request.num_computed_tokens = 0
        return has_ended

    def make_stats(self, *arguments: Any, **options: Any) -> Any:
        stats = super().make_stats(*arguments, **options)
        if stats is not None:
            attach_counts(stats, self.kv_cache_manager.ledger.counts(), self._page_bytes * self._ranks)
        return stats

    @property
    def _ranks(self) -> int:
        return self.parallel_config.tensor_parallel_size

    def _log_capacity(self) -> None:
        service = self._service
        pages = self.kv_cache_manager.pages
        length = min(self.max_model_len, trained_length(service.config))
        dense = service.shape.dense_bytes(length, service.dtype.itemsize)
        memory = pages * self._page_bytes * self._ranks
        init_logger("vllm.kvpop").info(
            "kvpop: %d conversations of any length fit, running or idle, where a dense cache fits %.1f of %d tokens.",
            pages,
            memory / dense,
            length,
        )


class _AsyncPageScheduler(PageScheduler, AsyncScheduler):
    pass


class LedgerManager(KVCacheManager):
    """Answers the scheduler's questions about memory from a `Ledger`. vLLM's own pool of blocks stays untouched."""

    planned: Visit
    """That of the waiting request which the scheduler last looked up. It goes on to admit that one, or none."""

    def __init__(self, scheduler: PageScheduler, reuses: bool) -> None:
        super().__init__(
            scheduler.kv_cache_config,
            scheduler.max_model_len,
            scheduler.block_size,
            scheduler.hash_block_size,
            enable_caching=scheduler.cache_config.enable_prefix_caching,
            collect_stats=scheduler.collect_stats,
        )
        self._service = scheduler._service
        self._marks = self._service.chat_marks
        self._prompts: dict[str, Arrival] = {}
        # vLLM gives its first page to no request.
        numbers = range(1, scheduler.kv_cache_config.num_blocks)
        self.pages = len(numbers)
        self.ledger = Ledger(numbers, reuses and self.enable_caching)

    @property
    def usage(self) -> float:
        return len(self.ledger.visits) / self.pages

    def get_num_cached_tokens(self, request: Request) -> int:
        return self.ledger.plan(self._prompt(request)).hit

    def get_computed_blocks(self, request: Request, *_: Any) -> tuple[KVCacheBlocks, int, int]:
        self.planned = self.ledger.plan(self._prompt(request))
        if not _has_tokens(request):
            self.planned.snapshots.clear()
        return self.empty_kv_cache_blocks, self.planned.hit, 0

    def allocate_slots(self, request: Request, *_: Any, **__: Any) -> KVCacheBlocks | None:
        name = request.request_id
        if name in self.ledger.visits:
            self.ledger.reach(name, request.num_computed_tokens)
            return self.empty_kv_cache_blocks
        if not self.ledger.admit(name, self.planned):
            return None
        del self._prompts[name]
        return self.get_blocks(name)

    def get_blocks(self, request_id: str) -> KVCacheBlocks:
        """Return a request's row of the block table: its page, and then how many tokens it protects.

        No other value of a request's own reaches a layer, in each of vLLM's runners and under CUDA graphs.
        """
        visit = self.ledger.visits[request_id]
        return KVCacheBlocks(([KVCacheBlock(visit.page), KVCacheBlock(visit.prompt.protected)],))

    def cache_blocks(self, request: Request, num_computed_tokens: int) -> None:
        """A page gets its text when it is released."""

    def free(self, request: Request) -> None:
        self._prompts.pop(request.request_id, None)
        if request.request_id not in self.ledger.visits:
            return
        # This counts a step that is still running, which ends before any later one can touch the page.
        count = request.num_computed_tokens
        is_known = _has_tokens(request) and count <= request.num_tokens
        text = _text(request, request.all_token_ids[:count]) if is_known else None
        self.ledger.release(request.request_id, text)

    def take_kv_cache_block_copies(self) -> tuple[list[KVCacheBlockCopy], list[KVCacheBlock]]:
        return [KVCacheBlockCopy(source, target) for source, target in self.ledger.take_copies()], []

    def reset_prefix_cache(self) -> bool:
        if self.ledger.visits:
            return False
        self.ledger.forget()
        return super().reset_prefix_cache()

    def _prompt(self, request: Request) -> Arrival:
        """Describe a waiting request. One that was preempted has part of its reply too."""
        known = self._prompts.get(request.request_id)
        if known is not None and len(known.text) == request.num_tokens:
            return known
        tokens = request.all_token_ids[: request.num_prompt_tokens]
        prompt = Arrival(
            text=_text(request, request.all_token_ids[:]),
            protected=self._service.protected(tokens),
            system_length=self._marks.system_length(tokens),
            reply_start=min(self._marks.reply_start(tokens), len(tokens) - 1),
            longest_hit=request.get_max_cache_hit_length() if _has_tokens(request) else 0,
        )
        self._prompts[request.request_id] = prompt
        return prompt


def _has_tokens(request: Request) -> bool:
    """A prompt of embeddings has none to know it by."""
    return request.prompt_embeds is None


def _text(request: Request, tokens: Sequence[int]) -> Text:
    lora = request.lora_request
    adapter = lora and (lora.lora_int_id, lora.lora_name, lora.lora_path)
    return Text.of(tokens, repr((request.cache_salt, adapter)))
