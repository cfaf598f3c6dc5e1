"""The engine as a server drives it: requests join, fork and leave, in pages that the caller owns."""

import os
import random
from dataclasses import dataclass, field, replace

import numpy
import pytest
import torch
from support import BUDGET, WINDOW, assert_close, budget_of, reference, tokens, untrained_export

from kvpop.cache import Batch, Pool, build_engine, page_spec
from kvpop.hf.configs import shape_of
from kvpop.hf.routing import routed, routing_arguments
from kvpop.hf.tiny import tiny_model
from kvpop.kernels import Attention, Requests
from kvpop.loading import load_policy
from kvpop.policy import Budget

PAGES, UNEVEN = 5, [[1, 4], [3, 2]]


@dataclass
class Live:
    protected: int
    text: list = field(default_factory=list)
    logits: list = field(default_factory=list)


def engine_in_dirty_memory(model, name, allocation, device):
    shape, loaded = shape_of(model.config), load_policy(name).allocated(allocation)
    budget = budget_of(loaded, shape, budget=BUDGET, window=WINDOW, protect_prompt=False)
    loaded.policy.bind(shape, budget, 0, torch.device(device))
    layers = zip(model.model.layers[: shape.layers], shape.sliding_windows, strict=True)
    attention = [Attention(layer.self_attn.scaling, sliding_window) for layer, sliding_window in layers]
    rules = budget.rules(shape)
    spec = page_spec(loaded.policy, budget, rules, shape, torch.float32)
    # All ones is NaN in every float type, and pages have a gap between them.
    pages = torch.full((PAGES, spec.nbytes + 192), 255, dtype=torch.uint8, device=device)
    pages[::2] = torch.randint(256, pages[::2].shape, generator=torch.Generator().manual_seed(0))
    return build_engine(Pool(spec, pages[:, : spec.nbytes]), loaded.policy, rules, attention)


@torch.no_grad()
def one_call(model, engine, live, rng):
    """Some of the `live` requests get new tokens, in any order, with padding between and after them."""
    requests, text, positions = [], [], []
    for page in rng.sample(sorted(live), rng.randint(1, len(live))):
        count, padding, seen = (
            rng.choice([0, 1, 1, 1, 2, 7, 19, 40]),
            rng.choice([0, 0, 3]),
            len(live[page].text),
        )
        requests.append(
            {
                "page": page,
                "start": len(text),
                "count": count,
                "seen": seen,
                "protected": live[page].protected,
            }
        )
        text += tokens(count + padding, rng.randrange(10**6))[0].tolist()
        positions += range(seen, seen + count + padding)
    columns = {
        name: torch.tensor([row[name] for row in requests], device=model.device) for name in requests[0]
    }
    counts = columns["count"].tolist()
    batch = Batch.of(Requests.of(**columns, longest=max(counts)), counts)

    def attend(layer, query, keys, values, hidden, _):
        flat = [each[0].transpose(0, 1) for each in (query, keys, values)]
        if hidden is None:
            return engine.attend_borrowed(layer, flat[0], batch).transpose(0, 1)[None]
        return engine.attend(layer, *flat, hidden[0], batch).transpose(0, 1)[None]

    ids, positions = (torch.tensor([[*each, 0]], device=model.device) for each in (text, positions))
    logits = model(ids, use_cache=False, **routing_arguments(attend, positions)).logits[0]
    for row in requests:
        own = slice(row["start"], row["start"] + row["count"])
        live[row["page"]].text += text[own]
        live[row["page"]].logits += logits[own]


@pytest.mark.parametrize(
    ("family", "allocation", "protections"),
    [
        ("llama", UNEVEN, [4]),
        ("gemma3_text", UNEVEN, [4]),
        ("qwen3", "even", [0, 4, 20]),
        ("gemma4_text", [[1, 4], [3]], [4]),
    ],
)
@pytest.mark.parametrize("kind", ["mlp", "mlstm", "random", "streaming"])
def test_each_request_equals_its_solo_masked_pass(kind, family, allocation, protections, device, tmp_path):
    check_against_solo_passes(kind, family, allocation, protections, device, tmp_path)


@pytest.mark.parametrize(
    ("kind", "family", "allocation", "settings"),
    [
        ("mlp", "llama", UNEVEN, {"hidden_state": True, "lifetime": "exponential"}),
        ("mlp", "llama", UNEVEN, {"decay_step": 3}),
        ("mlstm", "llama", UNEVEN, {"hidden_state": True}),
        pytest.param("mlstm", "gemma4_text", [[1, 4], [3]], {"hidden_state": True}, marks=pytest.mark.slow),
        ("mlstm", "llama", UNEVEN, {"memory_keys": False, "delay": 0}),
    ],
)
def test_the_scorers_kernels_equal_their_modules(kind, family, allocation, settings, tmp_path, monkeypatch):
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("On a card, the test above runs them")
    pytest.importorskip("triton")
    monkeypatch.setattr("kvpop.cache.scoring.uses_triton", lambda tensor: True)
    monkeypatch.setattr("kvpop.kernels.scoring.gpu_memory._QUEUED", 4)
    monkeypatch.setattr("kvpop.cache.batch.Batch.groups", None)
    check_against_solo_passes(kind, family, allocation, [4], "cpu", tmp_path, calls=18, **settings)


def check_against_solo_passes(kind, family, allocation, protections, device, tmp_path, calls=30, **settings):
    model, rng = tiny_model(family).to(device), random.Random(f"{kind} {family}")
    name = untrained_export(model, kind, tmp_path, **settings) if kind.startswith("ml") else kind
    engine, live, left, forks = engine_in_dirty_memory(model, name, allocation, device), {}, [], 0
    with routed(model):
        for _ in range(calls):
            free, event = [page for page in range(PAGES) if page not in live], rng.random()
            if free and (event < 0.3 or not live):
                live[rng.choice(free)] = Live(protected=rng.choice(protections))
            elif free and event < 0.55:
                page, source, forks = rng.choice(free), rng.choice(sorted(live)), forks + 1
                engine.pool.pages[page] = engine.pool.pages[source]
                live[page] = replace(live[source], text=live[source].text[:], logits=live[source].logits[:])
            elif len(live) > 1 and event > 0.7:
                left.append(live.pop(rng.choice(sorted(live))))
            one_call(model, engine, live, rng)
    requests = [request for request in (*left, *live.values()) if request.text]
    assert left and forks and max(len(request.text) for request in requests) > 2 * BUDGET
    for request in requests:
        text = torch.tensor([request.text], device=device)
        expected = reference(model, name, text, allocation=allocation, sinks=request.protected)
        assert_close(torch.stack(request.logits), expected[0])


def test_a_budget_holds_pythons_own_integers_which_triton_needs():
    budget = Budget(*numpy.array([64, 4, 8]), bits=numpy.int32(4))
    assert {type(number) for number in (budget.slots, budget.sinks, budget.window, budget.bits)} == {int}
