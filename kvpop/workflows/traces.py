"""Letting a model write its own training text."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from kvpop.data import Prompt, read_prompts
from kvpop.errors import KvpopError
from kvpop.eval.settings import EngineName, Precision
from kvpop.hf.completion import Completion, Sampling, complete, encode, sample_seed
from kvpop.hf.models import load_tokenizer
from kvpop.journal import Journal
from kvpop.serving.offline import complete_all, running_vllm
from kvpop.workflows.models import check_engine, open_model, placement

FORMAT, FORMAT_VERSION = "kvpop-trace-file", 1
_THINK = "<think>"


class Written(NamedTuple):
    path: str
    traces: int
    new: int


def traces(
    *,
    model: str,
    prompts: str,
    output: str,
    samples: int = 1,
    max_new_tokens: int = 4096,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int = 0,
    batch_size: int = 8,
    device: str = "auto",
    dtype: Precision = "auto",
    engine: EngineName = "transformers",
    engine_args: dict[str, Any] | None = None,
) -> Written:
    """Let a model write its own training text, with a dense cache. Run it again to go on after a stop.

    Args:
        model: A Hub id or a folder.
        prompts: A JSON Lines file of `prompt`, `messages` or `text` records.
        output: The JSON Lines file to write, which data.train reads as it is.
        samples: Replies to each prompt.
        max_new_tokens: The longest reply.
        temperature: 0 is greedy. This and the next two default to the model's own.
        top_p: Sample from the likeliest tokens that have this much probability together.
        top_k: Sample from this many likeliest tokens.
        seed: With a prompt's id, decides its samples.
        batch_size: Replies to write at once.
        device: cpu, cuda or cuda:N.
        dtype: auto is bfloat16 on a GPU and float32 on the CPU.
        engine: What generates. vllm is far faster with many long replies, and needs kvpop's vllm extra.
        engine_args: Arguments for vllm.LLM, as JSON, such as '{"tensor_parallel_size": 2}'.
    """
    sampling = Sampling(max_new_tokens, temperature, top_p, top_k)
    if min(samples, batch_size) < 1:
        raise KvpopError("--samples and --batch_size must be 1 or more.")
    check_engine(engine, engine_args, [device])
    wanted = {
        f"{prompt.id}/{sample}": prompt for prompt in read_prompts(prompts) for sample in range(samples)
    }
    settings = {"model": model, "seed": seed, **asdict(sampling)}
    journal = Journal(Path(output), FORMAT, FORMAT_VERSION)
    todo = _unfinished(journal, wanted, settings)
    if todo:
        tokenizer = load_tokenizer(model)
        encoded = [encode(tokenizer, wanted[name]) for name in todo]
        seeds = [sample_seed(seed, name) for name in todo]

        def from_transformers() -> Iterator[tuple[int, Completion]]:
            network = open_model(model, device, dtype)
            for start in range(0, len(todo), batch_size):
                batch = slice(start, start + batch_size)
                yield from enumerate(
                    complete(network, tokenizer, encoded[batch], sampling, seeds[batch]), start
                )

        def from_vllm() -> Iterator[tuple[int, Completion]]:
            longest = max(map(len, encoded)) + max_new_tokens
            defaults = {"dtype": placement([device], dtype)[1], "max_model_len": longest}
            with running_vllm(model, None, defaults | (engine_args or {})) as llm:
                yield from complete_all(llm, encoded, sampling, seeds)

        replies = from_vllm() if engine == "vllm" else from_transformers()
        for index, reply in tqdm(replies, total=len(wanted), initial=len(wanted) - len(todo), unit="trace"):
            name, ending = todo[index], tokenizer.decode(encoded[index][-16:])
            journal.append([_record(name, wanted[name], ending, reply) | {"settings": settings}])
    return Written(output, len(wanted), len(todo))


def _unfinished(journal: Journal, wanted: dict[str, Prompt], settings: dict[str, Any]) -> list[str]:
    todo = dict(wanted)
    for record in journal.read():
        for name in (name for name in settings if record["settings"][name] != settings[name]):
            raise KvpopError(
                f"{journal.path} was written with {name} {record['settings'][name]}, not {settings[name]}. "
                "Use the same settings, or another --output."
            )
        prompt = todo.pop(record["id"], None)
        if prompt is not None and not _answers(record, prompt):
            raise KvpopError(
                f"The prompt {prompt.id} has changed since {journal.path} answered it. Use another --output."
            )
    return list(todo)


def _answers(record: dict[str, Any], prompt: Prompt) -> bool:
    if prompt.messages is None:
        return bool(record.get("text", "").startswith(prompt.text))
    return bool(record.get("messages", [])[:-1] == prompt.messages)


def _record(name: str, prompt: Prompt, prompt_ending: str, reply: Completion) -> dict[str, Any]:
    if prompt.messages is None:
        return {"id": name, "text": f"{prompt.text}{reply.text}", "truncated": reply.truncated}
    # Some templates open the reasoning themselves, and the reply then only closes it.
    opening = f"{_THINK}\n" if prompt_ending.rstrip().endswith(_THINK) else ""
    messages = [*prompt.messages, {"role": "assistant", "content": opening + reply.text}]
    return {"id": name, "messages": messages, "truncated": reply.truncated}
