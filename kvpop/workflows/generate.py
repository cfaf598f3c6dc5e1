"""Generating text for a prompt, a conversation or a file of prompts."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from kvpop.data import Prompt, read_prompts, read_text
from kvpop.errors import KvpopError
from kvpop.eval.settings import Precision
from kvpop.files import atomic_path, check_writable
from kvpop.hf.attach import attach
from kvpop.hf.cache import FixedCache
from kvpop.hf.chat import Conversation
from kvpop.hf.completion import Completion, Sampling, complete, encode
from kvpop.hf.configs import shape_of
from kvpop.hf.models import load_tokenizer
from kvpop.hf.source import ModelSource
from kvpop.loading import open_policy
from kvpop.workflows.models import model_name, open_model, room_for, shipped_for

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
    budget: int | None = None,
    sinks: int | None = None,
    window: int | None = None,
    protect_prompt: bool | int | None = None,
    memory: int | str | None = None,
    bits: int = 16,
    system: str = "",
    raw: bool = False,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int = 0,
    batch_size: int = 8,
    output: str = "",
    allow_other_weights: bool = False,
    device: str = "auto",
    dtype: Precision = "auto",
    _show: Show,
    _turns: Iterable[str] = (),
) -> Totals:
    """Generate text inside a fixed cache.

    Args:
        policy: A baseline, pretrained, an export's folder or Hub id, or MODULE:CLASS. POLICY@EXPORT gives it
            that export's allocation.
        prompt: What to ask. With --file, it follows the file's text.
        file: A text file to use as the prompt.
        batch: A JSON Lines file of `prompt`, `messages` or `text` records. Replies come as JSON Lines.
        chat: Hold a conversation, one turn a line of standard input.
        model: A Hub id or a folder. This and the next four default to the policy's own.
        budget: Slots for each KV head, on average.
        sinks: Leading tokens that always stay.
        window: Newest tokens that always stay.
        protect_prompt: true, false or a count of leading tokens.
        memory: In place of a budget, the most that a sequence may take: bytes, or a size such as 6MB.
        bits: 16 stores keys and values in the model's dtype. 8 and 4 round them, so that more fit the same bytes.
        system: A system message.
        raw: Continue the prompt as plain text, without the chat template.
        max_new_tokens: The longest reply.
        temperature: 0 is greedy. This and the next two default to the model's own.
        top_p: Sample from the likeliest tokens that have this much probability together.
        top_k: Sample from this many likeliest tokens.
        seed: For sampling, and for the random policy.
        batch_size: Prompts of --batch to run at once; 1 if an allocation makes room for each whole prompt.
        output: A file for the replies to --batch, in place of standard output.
        allow_other_weights: Accept scorers that were trained for other weights of the same shape.
        device: cpu, cuda or cuda:N.
        dtype: auto is bfloat16 on a GPU and float32 on the CPU.
    """
    sampling = Sampling(max_new_tokens, temperature, top_p, top_k)
    loaded = open_policy(policy, shipped_for(model))
    room = (
        None
        if memory is None
        else room_for(memory, ModelSource(model_name(model, [loaded])), [device], dtype)
    )
    limits = loaded.budget(budget, sinks, window, protect_prompt, bits, room)
    text = "\n\n".join(part for part in (read_text(file) if file else "", prompt) if part)
    if bool(batch) == bool(text or chat):
        raise KvpopError("Give either --prompt, --file or --chat, or else --batch.")
    if (output and not batch) or (raw and (chat or system)) or (batch and (raw or system)) or batch_size < 1:
        raise KvpopError(
            "--output and a positive --batch_size go with --batch, whose records set their own form; "
            "--raw goes with neither --chat nor --system."
        )
    if output:
        check_writable(Path(output), inputs=[batch])
    name = model_name(model, [loaded])
    tokenizer = load_tokenizer(name)
    prompts = read_prompts(batch) if batch else []
    encoded = [encode(tokenizer, each) for each in prompts]
    limits.protected(max(map(len, encoded), default=0))
    network = open_model(name, device, dtype)
    settings: dict[str, Any] = limits.arguments() | {"budget": budget, "memory": memory, "seed": seed}
    with attach(network, loaded, allow_other_weights=allow_other_weights, **settings) as cache:
        session = _Session(network, tokenizer, cache, sampling, seed, _show)
        if batch:
            size = 1 if limits.sized_by_prompt else batch_size
            _write_replies(session.batches(prompts, encoded, size), output, _show)
        elif raw or not (chat or system or tokenizer.chat_template):
            session.stream(encode(tokenizer, Prompt("", None, text)))
        else:
            conversation = Conversation(tokenizer, system)
            for turn in chain([text] if text else [], _turns if chat else []):
                conversation.hear(session.stream(conversation.ask(turn)))
    return session.totals


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, show: Show) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._show = show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text + "\n" * stream_end)


@dataclass
class _Session:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    cache: FixedCache
    sampling: Sampling
    seed: int
    show: Show
    totals: Totals = field(default_factory=Totals)

    def stream(self, prompt: list[int]) -> Completion:
        return self._run([prompt], streamer=_Streamer(self.tokenizer, self.show))[0]

    def batches(self, prompts: list[Prompt], encoded: list[list[int]], size: int) -> Iterator[dict[str, Any]]:
        for start in range(0, len(prompts), size):
            self.cache.reset()
            replies = self._run(encoded[start : start + size])
            for prompt, reply in zip(prompts[start : start + size], replies, strict=True):
                yield {
                    "id": prompt.id,
                    "text": reply.text,
                    "tokens": len(reply.tokens),
                    "truncated": reply.truncated,
                }

    def _run(self, prompts: list[list[int]], **options: Any) -> list[Completion]:
        totals = self.totals
        seeds = [self.seed * 2**20 + totals.replies + row for row in range(len(prompts))]
        started = time.perf_counter()
        replies = complete(self.model, self.tokenizer, prompts, self.sampling, seeds, self.cache, **options)
        totals.seconds += time.perf_counter() - started
        totals.replies += len(replies)
        totals.tokens += sum(len(reply.tokens) for reply in replies)
        dense = shape_of(self.model.config).dense_bytes(
            self.cache.get_seq_length(), self.model.dtype.itemsize
        )
        totals.cache_bytes = max(totals.cache_bytes, self.cache.nbytes)
        totals.dense_bytes = max(totals.dense_bytes, dense * len(prompts))
        return replies


def _write_replies(replies: Iterator[dict[str, Any]], output: str, show: Show) -> None:
    with ExitStack() as files:
        if output:
            show = files.enter_context(
                files.enter_context(atomic_path(output)).open("w", encoding="utf-8")
            ).write
        for reply in replies:
            show(json.dumps(reply, ensure_ascii=False) + "\n")
