"""Runs jobs on one copy of the model."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache as memoised

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvpop.cache_config import CacheConfig, CachePlan
from kvpop.eval.answers import Bounds, answers_loss
from kvpop.eval.arms import Opener
from kvpop.eval.controls import Oracle, Planted
from kvpop.eval.jobs import Item, Job, Outcome, dense_usage, reply_outcome
from kvpop.eval.kl import TeacherForcing
from kvpop.hf.attach import attach_plan
from kvpop.hf.cache import FixedCache
from kvpop.hf.completion import complete
from kvpop.hf.configs import shape_of
from kvpop.policy import Policy
from kvpop.randomness import seed_generators


class Worker:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        made: Mapping[str, Policy] | None = None,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.shape = shape_of(model.config)
        self._open = memoised(Opener(self.shape, made or {}).__call__)

    def run(self, jobs: Iterable[Job]) -> Iterator[tuple[str, Outcome]]:
        """Each row's key and outcome, as soon as it is known."""
        for job in jobs:
            yield from zip((item.key for item in job.items), self._outcomes(job), strict=True)

    def _outcomes(self, job: Job) -> Iterable[Outcome]:
        if job.sampling is not None:
            return self._generated(job)
        return (
            self._looked_up(job.items)
            if job.items[0].questions
            else self._teacher_forced(job.items, job.last)
        )

    def _looked_up(self, items: list[Item]) -> Iterator[Outcome]:
        bounds = Bounds.of(self.model, items[0].tokens, items[0].questions)
        for item in items:
            with self._attached(item, item.arm.protected(item.prompt_length)) as cache:
                assert cache is not None
                loss = answers_loss(self.model, cache, item.tokens, item.questions)
                usage = self._usage(item, cache, 0, len(item.tokens))
            yield {"score": loss, **bounds._asdict(), **usage}

    def _teacher_forced(self, items: list[Item], last: int | None) -> Iterator[Outcome]:
        oracles = (
            item.arm.limits for item in items if isinstance(self._open(item.arm.source).policy, Oracle)
        )
        window = next((limits.window for limits in oracles if limits), None)
        text = TeacherForcing(self.model, items[0].tokens, window)
        for item in items:
            assert item.arm.budget
            with self._attached(item, item.arm.protected(item.prompt_length), text.targets) as cache:
                assert cache is not None
                kl, top1 = text.compare(cache, len(item.tokens) - last if last else item.arm.budget)
                outcome = {"score": kl, "top1": top1, **self._usage(item, cache, 0, len(item.tokens))}
            yield outcome

    def _generated(self, job: Job) -> list[Outcome]:
        assert job.sampling is not None
        items = job.items
        first = items[0]
        with self._attached(first, job.protection) as cache:
            prompts = [item.tokens for item in items]
            seeds = [item.sampling_seed for item in items]
            replies = complete(self.model, self.tokenizer, prompts, job.sampling, seeds, cache, job.compile)
            return [
                reply_outcome(reply)
                | self._usage(first, cache, row, len(prompts[row]) + len(reply.tokens) - 1)
                for row, reply in enumerate(replies)
            ]

    def _attached(
        self, item: Item, protection: bool | int, targets: list[Tensor] | None = None
    ) -> AbstractContextManager[FixedCache | None]:
        arm = item.arm
        if arm.limits is None:
            return nullcontext()
        loaded = self._open(arm.source)
        if isinstance(loaded.policy, Oracle) and targets:
            loaded = replace(loaded, policy=loaded.policy.knowing(targets))
        elif isinstance(loaded.policy, Planted) and item.fact:
            loaded = replace(loaded, policy=loaded.policy.knowing(item.fact))
        seed_generators(arm.seed)
        # The weights were checked when the arms were made.
        plan = CachePlan(loaded, arm.limits, CacheConfig(seed=arm.seed, allow_other_weights=True))
        return attach_plan(self.model, plan.protecting(protection))

    def _usage(self, item: Item, cache: FixedCache | None, row: int, tokens: int) -> Outcome:
        """Of a row that saw `tokens`. One that ends early is fed padding afterwards, which does not count."""
        if cache is None:
            return dense_usage(self.shape, tokens, self.model.dtype.itemsize)
        visible = [min(tokens, sliding_window or tokens) for sliding_window in self.shape.sliding_windows]
        peaks = cache.peak_slots
        layers = [cache.positions(layer)[row] for layer in range(len(visible))]
        if self._open(item.arm.source).policy.eviction.whole_layers:
            # The padding may have set off a round.
            held = [positions.shape[-1] for positions in layers]
        else:
            held = [int((positions >= 0).sum(-1).min()) for positions in layers]
        return {
            "tokens": tokens,
            "peak_slots": min(peaks[row], tokens),
            "nbytes": cache.nbytes // len(peaks),
            "evicted": any(count < dense for count, dense in zip(held, visible, strict=True)),
        }
