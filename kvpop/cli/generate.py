"""`kvpop generate`."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rich.filesize import decimal
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from kvpop.cli.models import Precision, model_name, open_model, room_for, shipped_for
from kvpop.cli.options import run
from kvpop.data import Prompt, read_prompts, read_text
from kvpop.errors import KvpopError
from kvpop.files import atomic_path, check_writable
from kvpop.hf.attach import attach
from kvpop.hf.cache import FixedCache
from kvpop.hf.chat import Conversation
from kvpop.hf.completion import Completion, Sampling, complete, encode
from kvpop.hf.configs import shape_of
from kvpop.hf.models import load_tokenizer
from kvpop.loading import open_policy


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
) -> None:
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
    room = None if memory is None else room_for(memory, model_name(model, [loaded]), [device], dtype)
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
        session = _Session(network, tokenizer, cache, sampling, seed)
        if batch:
            size = 1 if limits.sized_by_prompt else batch_size
            _write_replies(session.batches(prompts, encoded, size), output)
        elif raw or not (chat or system or tokenizer.chat_template):
            session.stream(encode(tokenizer, Prompt("", None, text)))
        else:
            conversation = Conversation(tokenizer, system)
            for turn in _turns(text, chat):
                conversation.hear(session.stream(conversation.ask(turn)))
    print(session.summary(), file=sys.stderr)


class _Session:
    """Generates, and keeps the totals for the closing line."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        cache: FixedCache,
        sampling: Sampling,
        seed: int,
    ) -> None:
        self.model, self.tokenizer, self.cache, self.sampling, self.seed = (
            model,
            tokenizer,
            cache,
            sampling,
            seed,
        )
        self.replies = self.tokens = self.cache_bytes = self.dense_bytes = 0
        self.seconds = 0.0

    def stream(self, prompt: list[int]) -> Completion:
        return self._run(
            [prompt], streamer=TextStreamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True)
        )[0]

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

    def summary(self) -> str:
        return (
            f"{self.tokens} tokens, {self.tokens / (self.seconds or 1):.1f} a second (reading the prompt included). "
            f"Cache: {decimal(self.cache_bytes)}; dense would hold {decimal(self.dense_bytes)}."
        )

    def _run(self, prompts: list[list[int]], **options: Any) -> list[Completion]:
        seeds = [self.seed * 2**20 + self.replies + row for row in range(len(prompts))]
        started = time.perf_counter()
        replies = complete(self.model, self.tokenizer, prompts, self.sampling, seeds, self.cache, **options)
        self.seconds += time.perf_counter() - started
        self.replies += len(replies)
        self.tokens += sum(len(reply.tokens) for reply in replies)
        dense = shape_of(self.model.config).dense_bytes(
            self.cache.get_seq_length(), self.model.dtype.itemsize
        )
        self.cache_bytes = max(self.cache_bytes, self.cache.nbytes)
        self.dense_bytes = max(self.dense_bytes, dense * len(prompts))
        return replies


def _turns(first: str, chat: bool) -> Iterator[str]:
    if first:
        yield first
    while chat:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def _write_replies(replies: Iterator[dict[str, Any]], output: str) -> None:
    with (
        atomic_path(output) if output else nullcontext() as draft,
        draft.open("w", encoding="utf-8") if draft else nullcontext(sys.stdout) as file,
    ):
        for reply in replies:
            print(json.dumps(reply, ensure_ascii=False), file=file, flush=True)


def main(argv: list[str]) -> None:
    run(generate, "generate", argv)
