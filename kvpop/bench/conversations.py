"""An agent's traffic: conversations of many turns, in which far more is read than written."""

import asyncio
from random import Random
from time import perf_counter
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from kvpop.data.builtin import documentation_topics, library_modules
from kvpop.eval.tasks.probes.judges import first_number_is

_SERVICES = ("billing", "search", "storage", "gateway", "mailer", "ranking", "ledger", "camera")
_REPLY_TOKENS = 8
_MEAN_PAUSE_SECONDS = 0.5


class Traffic(NamedTuple):
    conversations: int
    turns: int
    system_tokens: int
    turn_tokens: int
    facts: int
    """So many of the first turns each state a fact, and as many of the last ask for one."""


class ScriptedTurn(NamedTuple):
    message: str
    pause: float
    """Seconds before it is sent, as for a tool to run."""
    reply_opening: str = ""
    """The first words of the reply, if a fact is asked for. Small models need them to answer at all."""
    answer: str = ""


class Dialogue(NamedTuple):
    system: str
    turns: list[ScriptedTurn]


class TurnOutcome(NamedTuple):
    first_token: float
    prompt_tokens: int
    cached_tokens: int
    recalled: bool | None


def dialogues(tokenizer: PreTrainedTokenizerBase, traffic: Traffic) -> list[Dialogue]:
    """Write the conversations: the same each time, with Python's manual and library as their text."""

    def encoded(texts: dict[str, str]) -> list[int]:
        return tokenizer.encode("\n".join(texts.values())[:400_000], add_special_tokens=False, verbose=False)

    def excerpt(tokens: list[int], start: int, count: int) -> str:
        return str(tokenizer.decode(tokens[start : start + count]))

    manual = excerpt(encoded(documentation_topics()), 0, traffic.system_tokens)
    system = f"You look after a Python service. Its manual follows.\n\n{manual}"
    code = encoded(library_modules())
    written = []
    for number in range(traffic.conversations):
        draw = Random(number)
        facts = {name: str(draw.randrange(1000, 10_000)) for name in draw.sample(_SERVICES, traffic.facts)}
        statements = [f"Note: the port of the {name} service is {port}.\n\n" for name, port in facts.items()]
        turns = []
        for turn in range(traffic.turns - traffic.facts):
            output = excerpt(code, draw.randrange(len(code) - traffic.turn_tokens), traffic.turn_tokens)
            statement = statements[turn] if turn < len(statements) else ""
            turns.append(ScriptedTurn(f"{statement}Tool output:\n{output}", _pause(draw)))
        for name, port in facts.items():
            question = f"What is the port of the {name} service?"
            turns.append(ScriptedTurn(question, _pause(draw), f"The port of the {name} service is", port))
        written.append(Dialogue(system, turns))
    return written


async def converse(address: str, model: str, conversations: list[Dialogue]) -> list[TurnOutcome]:
    """Hold all the conversations at once, through the chat endpoint."""
    from openai import AsyncOpenAI, DefaultAsyncHttpxClient

    # Past any proxy that the environment names.
    direct = DefaultAsyncHttpxClient(trust_env=False)
    options: dict[str, Any] = {"api_key": "none", "max_retries": 0, "timeout": None, "http_client": direct}
    async with AsyncOpenAI(base_url=f"{address}/v1", **options) as client:
        held = await asyncio.gather(*(_hold(client, model, dialogue) for dialogue in conversations))
    return [outcome for outcomes in held for outcome in outcomes]


async def _hold(client: Any, model: str, dialogue: Dialogue) -> list[TurnOutcome]:
    messages = [{"role": "system", "content": dialogue.system}]
    outcomes = []
    for turn in dialogue.turns:
        await asyncio.sleep(turn.pause)
        messages.append({"role": "user", "content": turn.message})
        reply, outcome = await _ask(client, model, messages, turn)
        messages.append({"role": "assistant", "content": turn.reply_opening + reply})
        outcomes.append(outcome)
    return outcomes


async def _ask(
    client: Any, model: str, messages: list[dict[str, str]], turn: ScriptedTurn
) -> tuple[str, TurnOutcome]:
    is_begun = bool(turn.reply_opening)
    opening = [{"role": "assistant", "content": turn.reply_opening}] if is_begun else []
    start = perf_counter()
    stream = await client.chat.completions.create(
        model=model,
        messages=[*messages, *opening],
        temperature=0,
        max_tokens=_REPLY_TOKENS,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"continue_final_message": is_begun, "add_generation_prompt": not is_begun},
    )
    arrivals = [(perf_counter(), part) async for part in stream]
    reply = "".join(choice.delta.content or "" for _, part in arrivals for choice in part.choices)
    usage = arrivals[-1][1].usage
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
    recalled = first_number_is(turn.answer, reply) if turn.answer else None
    return reply, TurnOutcome(arrivals[0][0] - start, usage.prompt_tokens, cached, recalled)


def _pause(draw: Random) -> float:
    return draw.expovariate(1 / _MEAN_PAUSE_SECONDS)
