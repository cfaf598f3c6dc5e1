"""Runs jobs that generate through vLLM, with one engine for each policy's settings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvpop.errors import KvpopError
from kvpop.eval.arms import Arm, PolicySet
from kvpop.eval.controls import Planted
from kvpop.eval.jobs import Item, Job, Outcome, dense_usage, reply_outcome
from kvpop.eval.sections import Section
from kvpop.hf.completion import Sampling
from kvpop.hf.configs import shape_of
from kvpop.hf.models import load_config
from kvpop.serving import TESTED_VLLM, check_vllm
from kvpop.serving.offline import complete_all, running_vllm
from kvpop.serving.settings import ServerConfig, Service

# Arguments of `vllm.LLM` that change how fast replies come, and not what they say.
_SCHEDULING = (
    *("max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization", "kv_cache_memory_bytes"),
    *("tensor_parallel_size", "enforce_eager", "enable_prefix_caching", "disable_log_stats"),
)


@dataclass
class ServedWorker:
    """`arguments` go to `vllm.LLM`."""

    model: str
    sections: Sequence[Section]
    arguments: dict[str, Any]

    @property
    def row_settings(self) -> dict[str, Any]:
        """What tells its rows from transformers': vLLM samples with other noise."""
        settings = {"engine": f"vllm {TESTED_VLLM}", "longest_prompt": self._longest_prompt}
        deciding = {name: str(value) for name, value in self.arguments.items() if name not in _SCHEDULING}
        return settings | ({"engine_args": deciding} if deciding else {})

    def check(self, policy_set: PolicySet) -> None:
        check_vllm()
        if any(section.sampling is None for section in self.sections):
            raise KvpopError(
                "The tasks kl and lookup generate nothing. Name other tasks, and run those without --engine vllm."
            )
        for source, loaded in policy_set.loaded.items():
            if not loaded.policy.eviction.bounded or isinstance(loaded.policy, Planted):
                raise KvpopError(f"{source} cannot run in a server's pages. Run it without --engine vllm.")

    def run(self, jobs: Sequence[Job], dtype: torch.dtype) -> Iterator[tuple[str, Outcome]]:
        work: dict[ServerConfig | None, dict[Sampling, list[Item]]] = defaultdict(lambda: defaultdict(list))
        for job in jobs:
            assert job.sampling is not None
            work[self._settings(job.items[0].arm, job.protection)][job.sampling] += job.items
        longest = max(
            len(case.tokens) + section.settings["max_new_tokens"]
            for section in self.sections
            for case in section.cases
        )
        arguments = {"dtype": dtype, "max_model_len": longest} | self.arguments
        for settings, groups in work.items():
            with running_vllm(self.model, settings, arguments) as llm:
                usage = _Usage(self.model, settings, dtype)
                for sampling, items in groups.items():
                    prompts = [item.tokens for item in items]
                    seeds = [item.sampling_seed for item in items]
                    for index, reply in complete_all(llm, prompts, sampling, seeds):
                        tokens = len(prompts[index]) + len(reply.tokens) - 1
                        yield items[index].key, reply_outcome(reply) | usage(tokens)

    @property
    def _longest_prompt(self) -> int:
        return max(case.prompt_length or 1 for section in self.sections for case in section.cases)

    def _settings(self, arm: Arm, protection: bool | int) -> ServerConfig | None:
        if arm.limits is None:
            return None
        # The policy's name gives its allocation.
        settings: dict[str, Any] = arm.limits.arguments() | {"allocation": None, "protect_prompt": protection}
        return ServerConfig(
            policy=arm.source,
            longest_prompt=self._longest_prompt if protection is True else None,
            seed=arm.seed,
            # The weights were checked when the arms were made.
            allow_other_weights=True,
            **settings,
        )


class _Usage:
    """What a request of so many tokens held. A page's size is known from the settings alone."""

    def __init__(self, model: str, settings: ServerConfig | None, dtype: torch.dtype) -> None:
        config = load_config(model)
        self._shape = shape_of(config)
        self._dtype = dtype
        self._layout = settings and Service(settings, config, dtype).layout()

    def __call__(self, tokens: int) -> Outcome:
        if not self._layout:
            return dense_usage(self._shape, tokens, self._dtype.itemsize)
        layers = list(zip(self._layout.sizes, self._shape.sliding_windows, strict=True))
        return {
            "tokens": tokens,
            "peak_slots": min(tokens, max(max(sizes) for sizes, _ in layers)),
            "nbytes": self._layout.nbytes,
            "evicted": any(
                min(sizes) < min(tokens, sliding_window or tokens) for sizes, sliding_window in layers
            ),
        }
