import base64
import json
import re
from pathlib import Path

import numpy
import pytest

BASE = ("inspect", "--model", "tiny:llama", "--budget", 24, "--window", 8, "--output", "page.html")
STREAMING = (*BASE, "--policy", "streaming")


@pytest.fixture(autouse=True)
def text(kvpop):
    Path("text.txt").write_text("0123456789" * 10)


def read_page():
    """The data that the page's script draws from, with lifetimes as `[policies, layers, heads, tokens]`."""
    page = Path("page.html").read_text(encoding="utf-8")
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
    ends = numpy.stack([numpy.frombuffer(base64.b64decode(each), "<u2") for each in data["ends"]])
    return page, data, ends.reshape(len(ends), data["layers"], data["heads"], -1)


def test_the_page_holds_the_lifetimes_beside_random(kvpop):
    printed = kvpop(*STREAMING, "--file", "text.txt", "--prompt_tokens", 16)
    page, data, (streaming, random) = read_page()
    assert "".join(data["texts"]) == "0123456789" * 10
    assert (streaming == [100] * 4 + [min(100, token + 20) for token in range(4, 100)]).all()
    assert ((random == 100).sum(-1) == 24).all()
    assert (random[..., 4:16] < 100).any(), "the prompt is not protected unless asked"
    assert "streaming: 25% in a head, 25% in at least one head of a layer" in printed.out
    assert "25% in the average head" in page
    assert page.count("up to 24 slots") == 2
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))


def test_protection_covers_the_prompt_alone_for_every_policy(kvpop):
    kvpop(
        *STREAMING, "random", "--prompt", "Count: ", "--raw", "--file", "text.txt", "--protect_prompt", "true"
    )
    _, data, ends = read_page()
    assert (len(ends), data["prompt"]) == (2, 7)
    assert (ends[..., :7] == 107).all()
    assert (ends[0, ..., 7] < 107).all()


def test_the_model_replies_to_a_prompt_alone(kvpop):
    kvpop(*STREAMING, "--prompt", "</script><script>", "--length", 60)
    page, data, _ = read_page()
    prompt = "<|im_start|>user\n</script><script><|im_end|>\n<|im_start|>assistant\n"
    assert "".join(data["texts"][: data["prompt"]]) == prompt
    assert data["prompt"] < len(data["texts"]) <= 60
    assert page.count("<script") == 2


def test_it_says_when_the_text_was_cut_or_is_too_short(kvpop):
    assert "cut from 100 tokens to 50" in kvpop(*STREAMING, "--file", "text.txt", "--length", 50).err
    assert len(read_page()[1]["texts"]) == 50
    assert "All 100 tokens fit" in kvpop(*STREAMING, "--file", "text.txt", "--budget", 200).err
    assert "All 100 tokens fit" in read_page()[0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((), "Give a text with --file"),
        (("--file", "missing.txt"), "missing.txt"),
        (("--file", "text.txt", "--output", "text.txt"), "would overwrite"),
        (("--file", "text.txt", "--output", "."), "Cannot write"),
        (("--file", "text.txt", "--length", 24), "above the budget of 24"),
        (("--file", "text.txt", "--length", 40_000), "at most 32768"),
        (("--file", "text.txt", "--prompt_tokens", 101), "from 1 to the text's 100 tokens"),
        (("--file", "text.txt", "--prompt_tokens", 50, "--protect_prompt", "true"), "does not fit"),
        (("--prompt", "x" * 50, "--raw", "--length", 50), "The prompt alone has 50 tokens"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(refused, monkeypatch, arguments, expected):
    monkeypatch.delattr("kvpop.workflows.inspect.open_model")
    assert expected in refused(*STREAMING, *arguments)
