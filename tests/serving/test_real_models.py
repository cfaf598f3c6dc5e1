"""Real weights behind `kvpop serve`, through the `openai` client. They download 7 GB."""

import json
import re
from pathlib import Path

import pytest
from families import REAL_WEIGHTS
from serving.harness import needs_vllm

import kvpop
from kvpop.bench.servers import running_server
from kvpop.data.builtin import documentation_topics

pytestmark = [needs_vllm, pytest.mark.slow]
HOW_TO = (Path(__file__).parents[2] / "docs/how-to/serve-an-agent.md").read_text()
ON_A_CPU = ["--kv-cache-memory-bytes", "500M", "--enforce-eager"]


def test_granite_calls_a_tool_and_uses_its_result_in_a_conversation_longer_than_its_cache(tmp_path):
    name = REAL_WEIGHTS["granitemoehybrid"]
    short = {"length": 768, "max_steps": 30, "calibration_documents": 1, "validation_limit": 1, "devices": 1}
    scorers = kvpop.fit(name, "builtin:docs", budget=128, output=tmp_path, **short).export(
        tmp_path / "scorers"
    )
    (flags,) = re.findall(r"(?s)runs/granite/scorers (--budget.*?)\n```", HOW_TO)
    options = [
        name,
        "--policy",
        str(scorers),
        *flags.replace("\\", "").split(),
        *ON_A_CPU,
        "--dtype",
        "float32",
    ]
    with running_server("kvpop", [*options, "--enable-prompt-tokens-details"], tmp_path / "log") as server:
        (example,) = re.findall(r"(?s)```python\n(.*?)```", HOW_TO)
        names = {}
        exec(example.replace("http://127.0.0.1:8000", server.address), names)
        chat, asking = names["chat"], names["options"]

        messages = []
        for topic in ("assert", "break", "continue", "del", "pass"):
            text = documentation_topics()[topic]
            messages.append({"role": "user", "content": f"Keep this in mind:\n{text}"})
            messages.append({"role": "assistant", "content": "Noted."})
        messages.append({"role": "user", "content": "What is the weather in Lisbon?"})
        first = chat.create(messages=messages, **asking)
        reply = first.choices[0].message
        (call,) = reply.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": json.dumps({"celsius": 23})}
        second = chat.create(messages=[*messages, reply, result], **asking)

        schema = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
        structured = chat.create(
            model=name,
            messages=[{"role": "user", "content": "Name the capital of Italy, as JSON."}],
            response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": schema}},
            temperature=0,
            max_tokens=40,
        )
    print(first.usage.prompt_tokens, call.function, second.choices[0].message.content, second.usage)
    assert first.usage.prompt_tokens > 2 * 512
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Lisbon"})
    assert "23" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 4
    assert json.loads(structured.choices[0].message.content)["city"] == "Rome"


def test_smollm3_answers_under_streaming_and_its_reasoning_is_parsed(tmp_path):
    from openai import OpenAI

    name = REAL_WEIGHTS["smollm3"]
    options = [
        name,
        "--policy",
        "streaming",
        "--budget",
        "64",
        "--reasoning-parser",
        "deepseek_r1",
        *ON_A_CPU,
    ]
    with running_server("kvpop", [*options, "--max-num-batched-tokens", "256"], tmp_path / "log") as server:
        chat = OpenAI(base_url=f"{server.address}/v1", api_key="none").chat.completions
        question = {"role": "user", "content": "What is the capital of France?"}
        reply = chat.create(model=name, messages=[question], temperature=0, max_tokens=12)
    answer = reply.choices[0].message
    print(reply.usage.prompt_tokens, answer)
    # Its default system message has been evicted, and with it the order to think at length.
    assert reply.usage.prompt_tokens > 64 and "Paris" in answer.content
    assert answer.reasoning and "think>" not in answer.content
