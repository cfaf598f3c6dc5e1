"""Generating and evaluating."""

from functools import wraps

import pytest
import torch
from support import BUDGET, WINDOW, assert_close, attach, greedy, tokens, untrained_export

import kvpop
from kvpop.bench.samples import requests_of
from kvpop.cache import Batch
from kvpop.cli.main import main
from kvpop.hf.configs import shape_of
from kvpop.hf.models import load_model
from kvpop.hf.tiny import tiny_model
from kvpop.policy import Allocation
from pretend_cuda.machine import pretend_gpu
from pretend_cuda.rules import no_host_sync, noting_syncs

TEXTS = [{"text": " ".join(str(row * step**2) for step in range(60))} for row in range(1, 5)]
STEPS = 4


@pytest.fixture
def family():
    return "llama"


@pytest.fixture
def scorers(tmp_path):
    """A folder of each kind, whose heads differ in size as the shipped ones' do."""
    uneven = Allocation.of([[1, 4], [3, 2]])
    for kind in ("mlp", "mlstm"):
        untrained_export(tiny_model(), kind, tmp_path / kind, uneven)


@pytest.fixture
def steps_without_sync(monkeypatch, family):
    """Forbids syncs in each of the model's calls with one token a row, and lists those calls' devices."""
    model_class = type(tiny_model(family))
    forward = model_class.forward
    devices = []

    @wraps(forward)
    def checked(model, input_ids, **kwargs):
        if input_ids.shape[1] > 1:
            return forward(model, input_ids, **kwargs)
        devices.append(input_ids.device.type)
        with no_host_sync():
            return forward(model, input_ids, **kwargs)

    monkeypatch.setattr(model_class, "forward", checked)
    return devices


@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize("policy", ["mlp", "mlstm", "streaming", "random"])
def test_decoding_never_syncs_and_equals_the_cpus(policy, bits, scorers, steps_without_sync):
    def logits_on(device):
        model = load_model("tiny:llama", device=device)
        prompts = tokens(50, rows=2, device=device)
        mask = torch.ones_like(prompts)
        mask[0, :7] = 0
        with attach(model, policy, BUDGET, bits=bits) as cache:
            return greedy(model, cache, prompts, STEPS + 1, attention_mask=mask)[1].cpu()

    expected = logits_on("cpu")
    with pretend_gpu():
        actual = logits_on("cuda")
    assert steps_without_sync.count("cuda") == STEPS
    assert_close(actual, expected)


@torch.no_grad()
def syncs_of_a_mixed_step(policy, **settings):
    """Give a server's kind of step, with two sizes of prompt, to a cache that is full."""
    counts = [1, 30, 1, 3]
    with pretend_gpu():
        model = load_model("tiny:llama", device="cuda")
        with attach(model, policy, **settings) as cache:
            cache.prefill(tokens(2 * BUDGET, rows=len(counts), device="cuda"))
            engine = cache._session.sequences.engine(0)
            shape = shape_of(model.config)
            heads = (shape.query_heads, shape.kv_heads, shape.kv_heads)
            vectors = [torch.ones(sum(counts), count, shape.head_dim, device="cuda") for count in heads]
            hidden = torch.ones(sum(counts), shape.hidden_size, device="cuda")
            requests = requests_of(list(range(len(counts))), counts, [2 * BUDGET] * len(counts), 4, "cuda")
            with noting_syncs() as causes:
                batch = Batch.of(requests, counts)
                for layer in range(shape.layers):
                    engine.attend(layer, *vectors, hidden, batch)
    return causes


class Newest(kvpop.Policy):
    def score(self, tokens):
        return tokens.positions


@pytest.mark.parametrize("policy", ["mlp", "mlstm", "streaming", "random", Newest()], ids=str)
def test_a_step_with_prompts_never_syncs(policy, scorers):
    assert syncs_of_a_mixed_step(policy, bits=4) == []


@pytest.mark.parametrize("policy", ["h2o", "snapkv", "rkv", "vase", "tova", "random:interval=4"])
def test_a_baseline_with_an_interval_syncs_once_a_call(policy):
    assert len(syncs_of_a_mixed_step(policy)) == 1


@pytest.mark.parametrize("family", ["gemma4_text"])
def test_uneven_heads_and_borrowers_never_sync(family, steps_without_sync, tmp_path):
    policy = untrained_export(tiny_model(family), "mlstm", tmp_path)
    with pretend_gpu():
        model = load_model(f"tiny:{family}", device="cuda")
        with attach(model, policy, bits=4) as cache:
            greedy(model, cache, tokens(50, device="cuda"), STEPS + 1)
    assert steps_without_sync == ["cuda"] * STEPS


@pytest.mark.parametrize("bits", [16, 4])
def test_the_command_generates_on_the_gpu(bits, model_folder, scorers, steps_without_sync, hub_kernels):
    flags = (
        f"--policy mlp --budget {BUDGET} --bits {bits} --protect_prompt false --max_new_tokens {STEPS + 1}"
    )
    with pretend_gpu():
        main(["generate", "--model", model_folder, "--prompt", "Count to ten. " * 4, *flags.split()])
    assert steps_without_sync == ["cuda"] * STEPS
    assert hub_kernels == []


@pytest.mark.parametrize(
    "settings",
    [
        {"task": "kl", "policy": ["mlp", "snapkv"], "bits": [16, 4], "length": 64},
        {"task": "passcode", "policy": "mlp", "bits": 16, "length": 256},
    ],
    ids=["kl", "passcode"],
)
def test_evaluation_equals_the_cpus(settings, model_folder, scorers, hub_kernels):
    def results_on(device):
        report = kvpop.evaluate(
            model_folder,
            data=TEXTS,
            budget=BUDGET,
            window=WINDOW,
            protect_prompt=False,
            limit=1,
            device=device,
            dtype="float32",
            **settings,
        )
        return [row.score for row in report.rows], [row.text for row in report.rows]

    expected_scores, expected_texts = results_on("cpu")
    with pretend_gpu():
        scores, texts = results_on("cuda")
    assert hub_kernels == []
    assert any(scores) or any(texts)
    assert scores == pytest.approx(expected_scores, abs=1e-4)
    assert texts == expected_texts
