"""Generating text for a prompt, a conversation or a file of prompts."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from kvpop.cache_config import CacheConfig, resolve
from kvpop.data import Prompt, read_prompts, read_text
from kvpop.digests import digest
from kvpop.errors import KvpopError
from kvpop.eval.settings import Precision
from kvpop.files import check_writable
from kvpop.hf.attach import attach_plan
from kvpop.hf.cache import FixedCache
from kvpop.hf.chat import Conversation
from kvpop.hf.chat_marks import ChatMarks
from kvpop.hf.completion import Completion, Sampling, complete, decode, encode
from kvpop.hf.configs import shape_of
from kvpop.hf.identity import generation_settings
from kvpop.hf.models import load_tokenizer
from kvpop.hf.source import ModelSource
from kvpop.loading import open_policy
from kvpop.migrations.records import released_replies_run
from kvpop.policy.budget import SYSTEM
from kvpop.workflows.models import model_name, open_model, placement_for, shape_if_named
from kvpop.workflows.replies import Reply, as_line, write_replies

# Takes the text as it comes, with its line ends.
Show = Callable[[str], object]


@dataclass
class Totals:
    replies: int = 0
    tokens: int = 0
    seconds: float = 0.0
    cache_bytes: int = 0
    dense_bytes: int = 0


def generate(
    *,
    policy: str,
    prompt: str = "",
    file: str = "",
    batch: str = "",
    chat: bool = False,
    model: str = "",
    cache: CacheConfig,
    system: str = "",
    raw: bool = False,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    batch_size: int = 8,
    output: str = "",
    device: str = "auto",
    dtype: Precision = "auto",
    compile: bool | None = None,
    _show: Show,
    _turns: Iterable[str] = (),
) -> Totals:
    """Generate text inside a fixed cache.

    Args:
        policy: What decides which tokens stay: pretrained (the scorers that come with kvpop), a folder or Hub id
            of scorers, a baseline such as snapkv, or FILE.py:CLASS.
        prompt: What to ask. With --file, it follows the file's text.
        file: A text file to use as the prompt.
        batch: A JSON, CSV or Parquet file of `prompt`, `messages` or `text` records. Replies come as JSON Lines.
        chat: Hold a conversation, one turn a line of standard input.
        model: A Hub id or a folder. Trained scorers know their model.
        system: A system message.
        raw: Continue the prompt as plain text, without the chat template.
        max_new_tokens: The longest reply.
        temperature: 0 always takes the likeliest token. The model has defaults for temperature, top_p and top_k.
        top_p: Sample from the likeliest tokens that have this much probability together.
        top_k: Sample from this many likeliest tokens.
        batch_size: Prompts of --batch to run at once. Scorers that protect the prompt run one.
        output: A file for the replies to --batch, in place of standard output. After a stop, run it again to go on.
        device: cpu, cuda or cuda:N.
        dtype: auto is bfloat16 on a GPU (float16 on one without it) and float32 on the CPU.
        compile: On a GPU, compile the model's step first. By default only if max_new_tokens is 2048 or more.
    """
    sampling = Sampling(max_new_tokens, temperature, top_p, top_k)
    loaded = open_policy(policy, shape_if_named(model))
    text = "\n\n".join(part for part in (read_text(file) if file else "", prompt) if part)
    if bool(batch) == bool(text or chat):
        raise KvpopError("Give either --prompt, --file or --chat, or else --batch.")
    if (output and not batch) or (raw and (chat or system)) or (batch and (raw or system)) or batch_size < 1:
        raise KvpopError(
            "--output and a positive --batch_size go with --batch, whose records set their own form; "
            "--raw goes with neither --chat nor --system."
        )
    if output:
        check_writable(Path(output), inputs=[batch], loaded=[model, policy])
    name = model_name(model, [loaded])
    plan = resolve(loaded, cache, placement_for(ModelSource(name), [device], dtype))
    tokenizer = load_tokenizer(name)
    prompts = read_prompts(batch) if batch else []
    encoded = [encode(tokenizer, each) for each in prompts]
    length_of = ChatMarks.of(tokenizer).system_length if plan.budget.protect_prompt == SYSTEM else len
    plan.budget.protected(max(map(length_of, encoded), default=0))
    network = open_model(name, device, dtype)
    with attach_plan(network, plan, tokenizer) as fixed_cache:
        generator = _Generator(network, tokenizer, fixed_cache, sampling, plan.seed, _show, compile)
        if batch:
            replies_after = partial(
                generator.batches, prompts, encoded, 1 if plan.budget.sized_by_prompt else batch_size
            )
            if output:
                write_replies(Path(output), generator.run_names([prompts, encoded]), replies_after)
            else:
                for reply in replies_after(0):
                    _show(as_line(reply))
        elif raw or not (chat or system or tokenizer.chat_template):
            generator.stream(encode(tokenizer, Prompt("", None, text)))
        else:
            conversation = Conversation(tokenizer, system)
            for turn in chain([text] if text else [], _turns if chat else []):
                conversation.hear(generator.stream(conversation.ask(turn)))
    return generator.totals


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, show: Show) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._show = show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text + "\n" * stream_end)


@dataclass
class _Generator:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    cache: FixedCache
    sampling: Sampling
    seed: int
    show: Show
    compile: bool | None
    totals: Totals = field(default_factory=Totals)

    def run_names(self, prompts: object) -> list[str]:
        """Return the digest of all that decides the replies to `prompts`, and then its earlier forms."""
        attachment = self.cache._attachment
        plan = attachment.plan
        model = attachment.exact_identity(plan)
        generation = generation_settings(self.model)
        description = {
            "model": model.digest,
            "numerics": plan.origin["dtype"],
            "generation": generation,
            "policy": plan.description,
            "contents": plan.policy.contents(),
            "budget": plan.budget.describe(),
            "smoothed": plan.smoothed or None,
            "sampling": self.sampling.describe(),
            "seed": self.seed,
            "prompts": prompts,
        }
        current = digest("replies", 1, description)
        if plan.smoothed:
            return [current]
        return [current, released_replies_run(description, plan.origin, plan.budget.arguments(), model)]

    def stream(self, prompt: list[int]) -> Completion:
        return self._run([prompt], self.totals.replies, streamer=_Streamer(self.tokenizer, self.show))[0]

    def batches(
        self, prompts: list[Prompt], encoded: list[list[int]], size: int, done: int
    ) -> Iterator[Reply]:
        for start in range(done, len(prompts), size):
            self.cache.reset()
            batch = slice(start, start + size)
            replies = self._run(encoded[batch], start)
            for prompt, tokens, reply in zip(prompts[batch], encoded[batch], replies, strict=True):
                text = (
                    reply.text if prompt.text is None else decode(self.tokenizer, reply.tokens, after=tokens)
                )
                yield {
                    "id": prompt.id,
                    "text": text,
                    "tokens": len(reply.tokens),
                    "truncated": reply.truncated,
                }

    def _run(self, prompts: list[list[int]], number: int, **options: Any) -> list[Completion]:
        totals = self.totals
        seeds = [self.seed * 2**20 + number + row for row in range(len(prompts))]
        started = time.perf_counter()
        replies = complete(
            self.model, self.tokenizer, prompts, self.sampling, seeds, self.cache, self.compile, **options
        )
        totals.seconds += time.perf_counter() - started
        totals.replies += len(replies)
        totals.tokens += sum(len(reply.tokens) for reply in replies)
        dense = shape_of(self.model.config).dense_bytes(
            self.cache.get_seq_length(), self.model.dtype.itemsize
        )
        totals.cache_bytes = max(totals.cache_bytes, self.cache.nbytes)
        totals.dense_bytes = max(totals.dense_bytes, dense * len(prompts))
        return replies
