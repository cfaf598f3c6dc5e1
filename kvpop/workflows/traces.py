"""Letting a model write its own training text."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from kvpop.data import Prompt, read_prompts
from kvpop.data.reasoning import opening_at_end
from kvpop.data.records import Message, clean_messages, with_think_tags
from kvpop.data.verbatim import Verbatim
from kvpop.digests import digest
from kvpop.errors import KvpopError
from kvpop.eval.settings import EngineName, Precision
from kvpop.files import check_writable, exclusive
from kvpop.hf.completion import Completion, Sampling, complete, decode, encode, sample_seed
from kvpop.hf.identity import describe, generation_settings
from kvpop.hf.models import load_tokenizer
from kvpop.journal import Journal
from kvpop.migrations.records import trace_is_of
from kvpop.serving.offline import complete_all, running_vllm
from kvpop.workflows.models import check_engine, open_model, placement

FORMAT = "kvpop-trace-file"
FORMAT_VERSION = 1
# Data is read by its extension, and these are the ones under which plain JSON Lines are.
_EXTENSIONS = (".jsonl", ".ndjson", ".jsonlines", ".jl", ".ldjson", ".json")


class _Request(NamedTuple):
    name: str
    prompt: Prompt
    tokens: list[int]
    sampling: Sampling
    seed: int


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
        prompts: A JSON, CSV or Parquet file of `prompt`, `messages` or `text` records.
        output: The .jsonl file to write, which data.train reads as it is.
        samples: Replies to each prompt. A model that does not sample does so for all but the first.
        max_new_tokens: The longest reply.
        temperature: 0 always takes the likeliest token. The model has defaults for temperature, top_p and top_k.
        top_p: Sample from the likeliest tokens that have this much probability together.
        top_k: Sample from this many likeliest tokens.
        seed: With a prompt's id, decides its samples.
        batch_size: Replies to write at once.
        device: cpu, cuda or cuda:N.
        dtype: auto is bfloat16 on a GPU (float16 on one without it) and float32 on the CPU.
        engine: What generates. vllm is far faster with many long replies, and needs kvpop's vllm extra.
        engine_args: Arguments for vllm.LLM, as JSON, such as '{"tensor_parallel_size": 2}'.
    """
    sampling = Sampling(max_new_tokens, temperature, top_p, top_k)
    if min(samples, batch_size) < 1:
        raise KvpopError("--samples and --batch_size must be 1 or more.")
    sampling.check_varies(samples)
    check_engine(engine, engine_args, [device])
    asked = {prompt.id: prompt for prompt in read_prompts(prompts)}
    wanted = {
        f"{name}/{sample}": (prompt, sample) for name, prompt in asked.items() for sample in range(samples)
    }
    settings = {"model": model, "seed": seed, **sampling.describe()}
    check_writable(Path(output), inputs=[prompts], loaded=[model])
    journal = Journal(Path(output), FORMAT, FORMAT_VERSION)
    tokenizer = load_tokenizer(model)
    with exclusive(journal.path):
        _check_name(journal.path)
        written = _written(journal, asked, settings)
        todo = {name: each for name, each in wanted.items() if name not in written}
        encoded = {prompt.id: encode(tokenizer, prompt) for prompt, _ in todo.values()}
        precision = placement([device], dtype)[1]
        network = open_model(model, "cpu" if engine == "vllm" else device, precision)
        identity = _checked_model(journal, written.values(), model, network)
        # A sample does not depend on how many follow it, so a file can be extended.
        requests = [
            _Request(
                name,
                prompt,
                encoded[prompt.id],
                sampling.for_samples(samples if sample else 1, network.generation_config),
                sample_seed(seed, name),
            )
            for name, (prompt, sample) in todo.items()
        ]
        if engine == "vllm":
            replies = _from_vllm(model, requests, {"dtype": precision} | (engine_args or {}))
        else:
            replies = _from_transformers(network, tokenizer, requests, batch_size)
        del network
        verbatim = Verbatim(tokenizer)
        for request, reply in tqdm(replies, total=len(wanted), initial=len(wanted) - len(todo), unit="trace"):
            record = verbatim.added_to(
                _record(request.prompt, tokenizer, request.tokens, reply), reply.tokens
            )
            journal.append([{"id": request.name, **record, "settings": settings | {"identity": identity}}])
    return Written(output, len(wanted), len(todo))


def _check_name(output: Path) -> None:
    if output.suffix.lower() not in _EXTENSIONS:
        raise KvpopError(
            f"Traces are plain JSON Lines, and could not be read back from {output}. End its name in .jsonl."
        )


def _by_sampling(requests: list[_Request]) -> dict[Sampling, list[_Request]]:
    groups: dict[Sampling, list[_Request]] = {}
    for request in requests:
        groups.setdefault(request.sampling, []).append(request)
    return groups


def _from_transformers(
    model: Any, tokenizer: Any, requests: list[_Request], size: int
) -> Iterator[tuple[_Request, Completion]]:
    for sampling, group in _by_sampling(requests).items():
        for start in range(0, len(group), size):
            batch = group[start : start + size]
            prompts, seeds = [each.tokens for each in batch], [each.seed for each in batch]
            yield from zip(batch, complete(model, tokenizer, prompts, sampling, seeds), strict=True)


def _from_vllm(
    model: str, requests: list[_Request], arguments: dict[str, Any]
) -> Iterator[tuple[_Request, Completion]]:
    if not requests:
        return
    longest = max(len(each.tokens) + each.sampling.max_new_tokens for each in requests)
    with running_vllm(model, None, {"max_model_len": longest} | arguments) as llm:
        for sampling, group in _by_sampling(requests).items():
            prompts, seeds = [each.tokens for each in group], [each.seed for each in group]
            for index, reply in complete_all(llm, prompts, sampling, seeds):
                yield group[index], reply


def _written(
    journal: Journal, asked: dict[str, Prompt], settings: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """The settings of each trace that the file has, once it is clear that they answer these prompts."""
    written = {}
    for record in journal.read():
        theirs = written[record.get("id", "")] = record.get("settings", {})
        for name in (name for name in settings if name != "model" and theirs.get(name) != settings[name]):
            raise KvpopError(
                f"{journal.path} was written with {name} {theirs.get(name)}, not {settings[name]}. "
                "Use the same settings, or another --output."
            )
        name = str(record.get("id")).rpartition("/")[0]
        if name not in asked or not _answers(record, asked[name]):
            raise KvpopError(
                f"The prompt {name} has changed or gone since {journal.path} answered it. Use another --output."
            )
    return written


def _checked_model(journal: Journal, written: Iterable[dict[str, Any]], name: str, network: Any) -> str:
    """Return the digest that its traces record, once it is clear that this model wrote those in the file."""
    model = describe(network)
    generation = generation_settings(network)
    identity = digest("writer of traces", 1, {"model": model.digest, "generation": generation})
    for settings in written:
        if settings.get("identity") != identity and not trace_is_of(settings, name, model, generation):
            raise KvpopError(
                f"{journal.path} was written by another model ({settings.get('model')}, as it was then), or in another "
                "dtype. Use the same, or another --output."
            )
    return identity


def _answers(record: dict[str, Any], prompt: Prompt) -> bool:
    if prompt.messages is None:
        text = record.get("text", "")
        return bool(text[: record.get("prompt_characters", len(prompt.text or ""))] == prompt.text)
    theirs, ours = (
        list(map(with_think_tags, each)) for each in (record.get("messages", [])[:-1], prompt.messages)
    )
    return bool(theirs == ours and record.get("tools") == prompt.tools)


def _record(prompt: Prompt, tokenizer: Any, tokens: list[int], reply: Completion) -> dict[str, Any]:
    if prompt.text is not None:
        text = prompt.text + decode(tokenizer, reply.tokens, after=tokens)
        return {"text": text, "prompt_characters": len(prompt.text), "truncated": reply.truncated}
    answer = _message(prompt, tokenizer, tokens, reply)
    tools = {"tools": prompt.tools} if prompt.tools else {}
    return {"messages": [*(prompt.messages or []), answer], **tools, "truncated": reply.truncated}


def _message(prompt: Prompt, tokenizer: Any, tokens: list[int], reply: Completion) -> Message:
    """Return the reply as the model's own parser reads it, if it has one, and else as text."""
    if getattr(tokenizer, "response_template", None):
        # A reply may be cut short or malformed. It is a trace all the same.
        with suppress(ValueError, KvpopError):
            parsed = tokenizer.parse_response(reply.tokens, prefix=tokens, tools=prompt.tools)
            return clean_messages([{"content": "", **parsed, "role": "assistant"}])[0]
    opening = opening_at_end(tokenizer.decode(tokens[-16:]))
    return {"role": "assistant", "content": f"{opening}\n{reply.text}" if opening else reply.text}
