"""`kvpop serve`, through the `openai` client."""

import asyncio
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest
from serving.harness import attached_replies, needs_vllm
from support import tokens

from kvpop.bench.servers import running_server
from kvpop.export.bundled import DEFAULT_MODEL

pytestmark = needs_vllm
EXAMPLES = re.findall(r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "docs/serving.md").read_text())
TINY = ["--dtype", "float32", "--enforce-eager", "--max-model-len", "4096", "--max-num-seqs", "32"]


@contextmanager
def server(model, *options, log):
    with running_server("kvpop", [model, *options], log) as running:
        yield running.address, psutil.Process(running.process.pid)


def gauge(address, name, label="", owner="vllm"):
    with urlopen(f"{address}/metrics") as page:
        return float(
            re.search(rf"^{owner}:{name}{{.*{label}.*}} (.*)$", page.read().decode(), re.MULTILINE)[1]
        )


def test_a_server_without_the_plugin_does_not_start(llama):
    command = [sys.executable, "-m", "kvpop", "serve", llama[1], "--policy", "streaming", "--budget", "256"]
    ended = subprocess.run(
        command, env=os.environ | {"VLLM_PLUGINS": "kvpop_cpu"}, capture_output=True, text=True, timeout=120
    )
    assert ended.returncode == 2 and "VLLM_PLUGINS" in ended.stderr


def test_a_client_chats_with_the_shipped_scorers(tmp_path):
    from openai import OpenAI

    options = [
        "--policy",
        "pretrained",
        "--budget",
        "256",
        "--kv-cache-memory-bytes",
        "200M",
        "--enforce-eager",
    ]
    with server(DEFAULT_MODEL, *options, log=tmp_path / "log") as (address, process):
        listening = [each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
        assert [f"http://{ip}:{port}" for ip, port in listening] == [address]
        chat = OpenAI(base_url=f"{address}/v1", api_key="none").chat.completions
        asking = {
            "model": DEFAULT_MODEL,
            "messages": [{"role": "user", "content": "What is the capital of France?"}],
        }
        whole = chat.create(**asking, temperature=0, max_tokens=20).choices[0].message.content
        parts = chat.create(**asking, temperature=0, max_tokens=20, stream=True)
        assert "Paris" in whole and "".join(part.choices[0].delta.content or "" for part in parts) == whole
        samples = chat.create(**asking, temperature=1.5, max_tokens=20, n=3, seed=0).choices
        assert len({choice.message.content for choice in samples}) == 3
        names = {}
        exec(EXAMPLES[0].replace("http://127.0.0.1:8000", address), names)
        assert "Paris" in names["reply"].choices[0].message.content
        pages = {state: gauge(address, "pages", state, "kvpop") for state in ("in_use", "idle", "free")}
        page_bytes = gauge(address, "request_bytes", owner="kvpop")
        read, new = (gauge(address, "prompt_tokens_total", kind, "kvpop") for kind in ("read", "new"))
    assert pages["in_use"] == 0 < pages["idle"] and sum(pages.values()) == 200 * 2**20 // page_bytes - 1
    assert 0 < new <= read < 2 * new
    log = (tmp_path / "log").read_text()
    assert (
        "kvpop: pretrained in 256 slots" in log and f"kvpop: {sum(pages.values()):.0f} conversations" in log
    )


def test_the_offline_example_of_the_docs():
    on_a_cpu = "hf_overrides=overrides, enforce_eager=True, kv_cache_memory_bytes=2**28"
    source = EXAMPLES[1].replace("hf_overrides=overrides", on_a_cpu)
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "kvpop: pretrained in 256 slots" in done.stdout + done.stderr


def test_thousands_of_requests_leave_nothing_behind_and_a_long_prompt_fails_alone(llama, tmp_path):
    from openai import AsyncOpenAI, BadRequestError

    (model, folder), settings = llama, {"policy": "random", "budget": 20, "window": 4}
    prompts = [tokens(1 + seed % 16, seed)[0].tolist() for seed in range(47)]
    expected = [reply for reply, _ in attached_replies(model, settings, prompts, 24)]

    async def ask(client, turn, number):
        options = {"model": folder, "prompt": prompts[number % 47], "temperature": 0}
        options["extra_body"] = {"ignore_eos": True, "return_token_ids": True}
        async with turn:
            if number % 100 == 1:
                with pytest.raises(BadRequestError, match=r"room for 16 tokens.*this one has 17"):
                    await client.create(**options | {"prompt": [5] * 17})
            if number % 10 == 0:
                async with await client.create(**options, max_tokens=4000, stream=True) as stream:
                    await anext(stream)
            else:
                reply = await client.create(**options, max_tokens=24)
                assert reply.choices[0].token_ids == expected[number % 47]

    async def load(address, numbers):
        async with AsyncOpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0) as client:
            turn = asyncio.Semaphore(48)
            await asyncio.gather(*(ask(client.completions, turn, number) for number in numbers))

    options = [
        *(f"--{name}={value}" for name, value in settings.items()),
        *TINY,
        "--kv-cache-memory-bytes",
        "1M",
    ]
    with server(folder, *options, "--hf-overrides", '{"note": 1}', log=tmp_path / "log") as (
        address,
        process,
    ):
        resident = []
        for first in range(0, 2000, 500):
            asyncio.run(load(address, range(first, first + 500)))
            resident.append(
                sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
            )
        time.sleep(1)
        assert gauge(address, "num_requests_running") == gauge(address, "kv_cache_usage_perc") == 0
        # Had the cancelled ones gone on, they alone would have made 800,000.
        assert gauge(address, "generation_tokens_total") < 100_000
    print(f"Resident MB after each 500 requests: {[round(each / 1e6) for each in resident]}")
    assert resident[-1] < 1.01 * resident[0]
