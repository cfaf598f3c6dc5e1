"""lm-evaluation-harness's tasks inside a fixed cache. `python -m kvpop.eval.harness` is its command line."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from kvpop.cache_config import CacheConfig, CachePlan, resolve
from kvpop.errors import KvpopError
from kvpop.hf.attach import attach_plan
from kvpop.hf.cache import FixedCache
from kvpop.hf.head import TOKENS_AT_ONCE
from kvpop.hf.layers import placement_of
from kvpop.loading import PolicyLike, open_policy

try:
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import register_model
    from lm_eval.models.huggingface import HFLM
except ModuleNotFoundError as error:
    raise KvpopError(f'{error}. In kvpop\'s folder, run: pip install ".[lm-eval]"') from error


class _Reading(NamedTuple):
    """What the model reads to score a continuation: its context, then all of it but the last token."""

    context: tuple[int, ...]
    forced: tuple[int, ...]


class KvpopLM(HFLM):
    """lm-eval's Hugging Face model under a policy. `options` are those of `kvpop.attach` and of HFLM."""

    def __init__(
        self,
        pretrained: str | PreTrainedModel,
        policy: PolicyLike | None = None,
        budget: int | None = None,
        **options: Any,
    ) -> None:
        if policy is None:
            raise KvpopError("Name a policy, as in policy=snapkv,budget=256. The dense model is --model hf.")
        batch_size = str(options.get("batch_size", 1))
        if not batch_size.isdigit() or int(batch_size) < 1:
            raise KvpopError(f"batch_size must be a number, 1 or more; got {batch_size}.")
        options["budget"] = budget
        config = CacheConfig.taken_from(options)
        # The shipped scorers and the slots in a memory depend on the model. The name is checked before it loads.
        open_policy(policy)
        super().__init__(pretrained, **options)
        placement = placement_of(self.model)
        self._plan = resolve(open_policy(policy, placement.shape), config, placement)
        if self._plan.budget.sized_by_prompt:
            self.batch_size_per_gpu = 1
        self._name = policy if isinstance(policy, str) else repr(policy)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        with self._attached(self._plan):
            return super().loglikelihood(requests, disable_tqdm)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        plan = self._plan
        if plan.budget.protect_prompt is True:
            # Plain text has no prompt, and the context of lm-eval's last window may be nearly all of it.
            plan = plan.protecting(plan.budget.protected(None))
        with self._attached(plan):
            return super().loglikelihood_rolling(requests, disable_tqdm)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        with self._attached(self._plan):
            return super().generate_until(requests, disable_tqdm)

    def get_model_info(self) -> dict[str, Any]:
        settings = {"policy": self._name, **self._plan.budget.arguments(), "seed": self._plan.seed}
        settings["allow_other_weights"] = self._plan.config.allow_other_weights
        settings["allocation"] = str(settings["allocation"])
        return {**super().get_model_info(), "kvpop": settings}

    @contextmanager
    def _attached(self, plan: CachePlan) -> Iterator[None]:
        mixed = self.mixed_precision_dtype
        with (
            torch.no_grad(),
            torch.autocast(self.device.type, mixed, enabled=mixed is not None),
            attach_plan(self.model, plan, self.tokenizer) as cache,
        ):
            self._cache: FixedCache = cache
            try:
                yield
            finally:
                del self._cache

    def _model_generate(self, context: Tensor, max_length: int, stop: list[str], **options: Any) -> Tensor:
        self._cache.reset()
        return super()._model_generate(context, max_length, stop, **options, **self._cache.as_argument())

    def _loglikelihood_tokens(
        self,
        requests: Sequence[tuple[Any, list[int], list[int]]],
        disable_tqdm: bool = False,
        override_bs: int | None = None,
    ) -> list[tuple[float, bool]]:
        """HFLM's version makes one unmasked call, in which continuation and padding would count as prompt."""
        askers: dict[_Reading, list[int]] = {}
        for index, (_, context, continuation) in enumerate(requests):
            askers.setdefault(self._row(context, continuation), []).append(index)
        # Longest first, to run out of memory early; equal contexts side by side, to share their prefill.
        rows = sorted(askers, key=lambda row: (-len(row.context), row))
        answers = [(0.0, True)] * len(requests)
        starts = range(0, len(rows), self.batch_size)
        for start in tqdm(starts, "Scoring", disable=disable_tqdm or self.rank != 0, leave=False):
            batch = rows[start : start + self.batch_size]
            done = 0
            for logits in self._logits(batch):
                for row, log_probs in zip(batch, logits.float().log_softmax(-1), strict=True):
                    for index in askers[row]:
                        wanted = requests[index][2][done : done + len(log_probs)]
                        answers[index] = _extended(answers[index], log_probs, wanted)
                done += logits.shape[1]
        for (texts, _, _), answer in zip(requests, answers, strict=True):
            if texts is not None:
                self.cache_hook.add_partial("loglikelihood", texts, answer)
        return answers

    def _row(self, context: list[int], continuation: list[int]) -> _Reading:
        if not context or not 0 < len(continuation) <= self.max_length:
            raise KvpopError(
                f"A request has {len(context)} tokens of context and {len(continuation)} to score. Each needs "
                f"at least one, and the second at most max_length ({self.max_length}): fix the task, or raise that."
            )
        # As in HFLM, what exceeds max_length is cut from the front.
        room = self.max_length + 1 - len(continuation)
        return _Reading(tuple(context[-room:]), tuple(continuation[:-1]))

    def _logits(self, batch: list[_Reading]) -> Iterator[Tensor]:
        """What predicts each row's continuation, `[b, n, vocab]`, a few tokens at a time."""
        cache = self._cache
        contexts = list(dict.fromkeys(row.context for row in batch))
        cache.reset()
        first = cache.prefill(*self._padded(contexts, "left"))
        shared = torch.tensor([contexts.index(row.context) for row in batch])
        yield first[shared, None]
        forced, mask = self._padded([row.forced for row in batch], "right")
        if forced.numel() and len(contexts) < len(batch):
            cache.batch_select_indices(shared)
        for start in range(0, forced.shape[1], TOKENS_AT_ONCE):
            part = slice(start, start + TOKENS_AT_ONCE)
            yield self.model(forced[:, part], attention_mask=mask[:, part], **cache.as_argument()).logits

    def _padded(self, rows: list[tuple[int, ...]], side: str) -> tuple[Tensor, Tensor]:
        """The tokens and their mask."""
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        padded = pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side).to(self.device)
        return padded.clamp(min=0), padded >= 0


def _extended(answer: tuple[float, bool], log_probs: Tensor, wanted: list[int]) -> tuple[float, bool]:
    """A continuation's log-probability and whether it is the greedy one, after the further tokens `wanted`."""
    total, greedy = answer
    tokens = torch.tensor(wanted, dtype=torch.long, device=log_probs.device)
    log_probs = log_probs[: len(wanted)]
    total += log_probs.gather(-1, tokens[:, None]).sum().item()
    return total, greedy and torch.equal(log_probs.argmax(-1), tokens)


def main() -> None:
    """`lm_eval`, with `--model kvpop` added."""
    register_model("kvpop")(KvpopLM)
    try:
        cli_evaluate()
    except KvpopError as error:
        print(f"kvpop.eval.harness: error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
