"""Layers that differ in their KV heads, and layers that borrow keys and values."""

import pytest
import torch
from support import (
    BUDGET,
    WINDOW,
    assert_close,
    attach,
    feed,
    greedy,
    masked_logits,
    tokens,
    untrained_export,
    visibility,
)
from transformers import AutoConfig, AutoModelForCausalLM

import kvpop
from kvpop.data import Document, collate
from kvpop.eval.query_statistics import measure_queries
from kvpop.hf.identity import describe
from kvpop.hf.spec import Borrower, model_spec
from kvpop.hf.tiny import tiny_config, tiny_model
from kvpop.train.distiller import Distiller
from kvpop.train.models import hidden_states
from kvpop.train.recipe import Recipe

FAMILY = "gemma4_text"
SLIDING, FULL = "sliding_attention", "full_attention"
NO_BORROWERS = {"num_kv_shared_layers": 0}
TWO_BORROWERS_EACH = {
    "num_hidden_layers": 7,
    "num_kv_shared_layers": 4,
    "layer_types": [SLIDING, *[SLIDING, FULL] * 3],
}


@pytest.fixture
def model():
    return tiny_model(FAMILY)


def test_the_spec_lists_heads_and_borrowers():
    spec = model_spec(tiny_config(FAMILY, **TWO_BORROWERS_EACH))
    assert spec.shape.heads == ((2, 16), (2, 16), (1, 32))
    assert spec.borrowers == (Borrower(3, 1), Borrower(4, 2), Borrower(5, 1), Borrower(6, 2))


def test_other_models_store_their_shape_as_before():
    stored = describe(tiny_model()).model_dump(mode="json")["shape"]
    assert set(stored) == {"query_heads", "kv_heads", "head_dim", "hidden_size", "horizons", "linear"}


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        (NO_BORROWERS, "mlstm"),
        (TWO_BORROWERS_EACH, "mlp"),
        *(({}, name) for name in ("dms", "snapkv:interval=5", "h2o:interval=5", "vase", "triattention")),
    ],
)
def test_steps_and_chunks_equal_a_masked_pass(overrides, name, tmp_path):
    model = tiny_model(FAMILY, **overrides)
    text = tokens(70)
    policy = untrained_export(model, name, tmp_path) if name in ("mlp", "mlstm", "dms") else name
    if name == "triattention":
        measure_queries(model, [text[0]]).save(tmp_path / "queries")
        policy = f"triattention:calibration={tmp_path / 'queries'}"
    steps, seen = visibility(model, policy, text)
    expected = masked_logits(model, text, seen)
    assert_close(steps, expected)
    with attach(model, policy) as cache:
        assert_close(feed(model, cache, text, [38, 1, 31]), expected)


def test_a_borrower_sees_its_lenders_rounding(model):
    text = tokens(70)
    _, seen = visibility(model, "random", text)
    rounded = masked_logits(model, text, seen, bits=4)
    rounding = (masked_logits(model, text, seen) - rounded).abs().mean()
    for sizes in (1, 40):
        with attach(model, "random", bits=4) as cache:
            assert (feed(model, cache, text, sizes) - rounded).abs().mean() < rounding / 20


@pytest.mark.parametrize("bits", [16, 4])
def test_forks_and_files_go_on_alike(model, bits, tmp_path):
    policy = untrained_export(model, "mlstm", tmp_path / "scorers")
    prompt, rest = tokens(70).split(60, 1)
    with attach(model, policy, bits=bits) as cache:
        cache.prefill(prompt)
        cache.save(tmp_path / "cache")
        fork = cache.fork()
        expected = feed(model, cache, rest, [1, 9])
        assert_close(feed(model, fork, rest, [1, 9]), expected)
        cache.load(tmp_path / "cache")
        assert_close(feed(model, cache, rest, [1, 9]), expected)


def test_only_real_slots_take_bytes():
    model = tiny_model(FAMILY, global_head_dim=64)
    sizes = []
    for budget in (16, 32):
        with attach(model, "streaming", budget) as cache:
            cache.prefill(tokens(5))
            sizes.append(cache.nbytes)
    # A slot has a key, a value, a priority and a position.
    assert sizes[1] - sizes[0] == 16 * (2 * (2 * 16 * 4 + 12) + (2 * 64 * 4 + 12))
    for allocation in ("even", [0, 1], [1, 0]):
        with attach(model, "streaming", None, memory=sizes[1], bits=16, allocation=allocation) as cache:
            cache.prefill(tokens(5))
            assert cache.nbytes == sizes[1] if allocation == "even" else cache.nbytes <= sizes[1]


def test_a_users_policy_gets_one_shape_in_all_layers(model):
    class Newest(kvpop.Policy):
        def state(self, shape):
            return {"sum": torch.zeros(shape.kv_heads, shape.head_dim)}

        def score(self, tokens):
            tokens.state["sum"] = tokens.state["sum"] + tokens.keys.sum(2)
            return tokens.positions

    found = []
    for policy in (Newest(), "streaming"):
        with attach(model, policy) as cache:
            found.append(feed(model, cache, tokens(50), [48, 1, 1]))
    assert torch.equal(*found)


@torch.no_grad()
def test_a_step_compiles_as_one_graph(model, tmp_path):
    with attach(model, untrained_export(model, "mlstm", tmp_path)) as cache:
        cache.prefill(tokens(40))
        expected = feed(model, cache.fork(), tokens(2), 1)
        assert_close(
            feed(torch.compile(model, backend="eager", fullgraph=True), cache, tokens(2), 1), expected
        )


def test_the_text_side_of_a_checkpoint_that_reads_images():
    text = tiny_config(FAMILY, use_bidirectional_attention="vision").to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "position_embedding_size": 8}
    config = AutoConfig.for_model("gemma4", text_config=text, vision_config=vision)
    model = AutoModelForCausalLM.from_config(config).eval()
    prompts = tokens(60, rows=2)
    prompts[1, :15] = 0
    mask = (prompts != 0).long()
    _, expected = greedy(model, None, prompts, 4, attention_mask=mask)
    with attach(model, "random", 100) as cache:
        assert_close(greedy(model, cache, prompts, 4, attention_mask=mask)[1], expected)


def test_a_borrowers_attention_counts_in_its_lenders_target():
    network = Distiller(Recipe(f"tiny:{FAMILY}", BUDGET, window=WINDOW))
    student = network.models.student
    batch = collate([[Document("", tokens(70)[0], None)]])
    passes = [network.method.sparse_pass(batch, targets=True) for _ in range(2)]
    hidden_states(student, batch, passes[0])
    hidden_states(student, batch, lambda *call: call[1] if call[4] is None else passes[1](*call))
    for key, features in passes[0].features.items():
        gain = features.target - passes[1].features[key].target
        assert gain.min() == 0 < gain.max()


@pytest.mark.parametrize("scorer", ["mlp", "dms"])
def test_recomputing_layers_changes_no_gradient(scorer):
    batch = collate([[Document("", tokens(70)[0], None)]])
    gradients = []
    for recomputes in (False, True):
        torch.manual_seed(0)
        recipe = Recipe(
            f"tiny:{FAMILY}", BUDGET, window=WINDOW, scorer=scorer, activation_checkpointing=recomputes
        )
        network = Distiller(recipe)
        network(batch)["loss"].backward()
        gradients.append([weight.grad for weight in network.scorer.parameters()])
    assert all(gradient.any() for gradient in gradients[0])
    torch.testing.assert_close(*gradients)


def test_eval_and_plan_take_it(model):
    texts = [{"text": " ".join(str(row * step**2) for step in range(60))} for row in (1, 2)]
    settings = {"budget": BUDGET, "window": WINDOW, "length": 64, "protect_prompt": False}
    report = kvpop.evaluate(model, ["streaming", "oracle"], data=texts, **settings)
    assert {row.policy for row in report.rows if row.score > 0} >= {"streaming", "oracle"}
    dense, fixed = kvpop.plan(model, length=64, budget=[BUDGET], bits=[16], window=WINDOW).sizes
    assert dense.nbytes == (48 * 2 * 16 + 64 * 32) * 2 * 4
    with attach(model, "streaming") as cache:
        cache.prefill(tokens(5))
        assert cache.nbytes == fixed.nbytes
