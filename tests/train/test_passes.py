"""Training's forward pass against decoding, and what its gradients reach."""

import pytest
import torch
from support import BUDGET, WINDOW, assert_close, attach, feed, held, masked_logits, tokens, visibility

from kvpop.data import Document, collate
from kvpop.hf.head import OutputHead
from kvpop.hf.tiny import FAMILIES, tiny_model
from kvpop.policy import Allocation
from kvpop.scorers import ScorerPolicy
from kvpop.train.distiller import Distiller
from kvpop.train.models import hidden_states
from kvpop.train.recipe import Recipe

UNEVEN = Allocation.of([[1, 5], [3, 0]])


def distiller(name="tiny:llama", **settings):
    torch.manual_seed(0)
    return Distiller(Recipe(name, BUDGET, window=WINDOW, scorer_width=16, memory_width=8, **settings))


def document(length, seed=0, prompt_length=12):
    return Document("", tokens(length, seed)[0], prompt_length)


def gradients(network, batch):
    network.zero_grad()
    measures = network(batch)
    measures["loss"].backward()
    return measures, {name: w.grad.clone() for name, w in network.named_parameters() if w.requires_grad}


VARIANTS = {
    "default": {},
    "paper": {"hidden_state": False, "decay_unit": "token"},
    "exponential": {"lifetime": "exponential"},
}


@pytest.mark.parametrize(
    ("scorer", "family", "protect_prompt", "variant"),
    [
        *(("mlp", family, False, "default") for family in FAMILIES),
        *(("mlstm", family, False, "default") for family in list(FAMILIES)[:6]),
        *((scorer, "llama", 12, variant) for scorer in ("mlp", "mlstm") for variant in VARIANTS),
    ],
)
@torch.no_grad()
def test_hard_pass_prefill_and_decoding_agree(scorer, family, protect_prompt, variant, device):
    method = VARIANTS[variant]
    network = distiller(f"tiny:{family}", scorer=scorer, protect_prompt=protect_prompt, **method).to(device)
    heads = [layer.kv_heads for layer in network.identity.shape.heads]
    uneven = Allocation.of([row[:count] for row, count in zip(UNEVEN.shares, heads, strict=True)])
    network.method.allocate(None if variant == "paper" else uneven)
    batch = collate([[document(150)]])
    batch = batch._replace(input_ids=batch.input_ids.to(device), position_ids=batch.position_ids.to(device))
    hard = network.method.sparse_pass(batch)
    trained = OutputHead.of(network.models.student).log_probs(
        hidden_states(network.models.student, batch, hard)
    )

    model, policy = tiny_model(family).to(device), ScorerPolicy(network.scorer, network.method.budget)
    decoded, seen = visibility(model, policy, batch.input_ids, protect_prompt=protect_prompt)
    with attach(model, policy, protect_prompt=protect_prompt) as cache:
        prefilled = feed(model, cache, batch.input_ids, 41)
    steps = torch.arange(150)
    for layer in range(2):
        dense = network.method.rules[layer].unevicted(torch.arange(150).expand(1, heads[layer], 150))
        ends = hard.ends.get((0, layer), dense)[0].cpu()
        assert torch.equal(
            seen[layer, : len(ends)], (steps <= steps[:, None]) & (steps[:, None] < ends[:, None])
        )
        assert held(cache)[layer][0] == [steps[head == 150].tolist() for head in ends]
    expected = masked_logits(model, batch.input_ids, seen)
    for logits in (trained, prefilled, decoded):
        assert_close(logits.log_softmax(-1), expected.log_softmax(-1))


@pytest.mark.parametrize("scorer", ["mlp", "mlstm"])
def test_the_kl_alone_trains_the_scorers(scorer):
    network, batch = distiller(scorer=scorer, score_weight=0), collate([[document(100)]])
    network.method.allocate(UNEVEN)
    before = network.validate(batch)["kl"]
    _, first = gradients(network, batch)
    assert all(name.startswith("scorer.") for name in first)
    assert all(
        gradient.flatten(2).abs().sum(-1).min() > 0 for name, gradient in first.items() if "weight" in name
    )
    optimizer = torch.optim.Adam(network.scorer.parameters(), 1e-2)
    for _ in range(25):
        gradients(network, batch)
        optimizer.step()
    assert network.validate(batch)["kl"] < 0.7 * before


def test_cold_gates_are_the_hard_pass_but_for_the_token_on_the_cutoff():
    network, batch = distiller(gate_temperature=1e-6), collate([[document(100)]])
    soft, hard = network.method.sparse_pass(batch, soft=True), network.method.sparse_pass(batch)
    with torch.no_grad():
        outputs = [hidden_states(network.models.student, batch, attend) for attend in (soft, hard)]
        priorities = torch.randn(1, 2, 100, dtype=torch.float64)
        ends, cutoffs = network.method.rules[0].top(priorities, torch.arange(100).expand(1, 2, 100), 4)
        gates = soft._gates(network.method.rules[0], priorities, cutoffs, 4)
    assert_close(outputs[0][:, :BUDGET], outputs[1][:, :BUDGET])
    assert (soft.ends[0, 0] >= hard.ends[0, 0]).all() and (soft.ends[0, 0] == 100).sum() == 2 * 2 * BUDGET
    for query in (BUDGET, 70, 99):
        is_open = gates.priorities[..., : query - WINDOW + 1] >= gates.cutoffs[..., query, None]
        assert torch.equal(is_open, ends[..., : query - WINDOW + 1] > query)


@pytest.mark.parametrize("lse", ["sparse", "dense"])
@pytest.mark.parametrize("order", [1, 2])
@torch.no_grad()
def test_the_target_is_the_formula(lse, order):
    network, batch = distiller(lse=lse, target_order=order), collate([[document(70)]])
    attend, calls = network.method.sparse_pass(batch, targets=True), []
    hidden_states(network.models.student, batch, lambda *call: (calls.append(call), attend(*call))[1])
    _, query, keys, _, _, (scale, *_) = calls[1]
    logits = (query @ keys.repeat_interleave(2, 1).mT * scale)[0].double()
    steps = torch.arange(70)
    ends = attend.ends[0, 1][0].repeat_interleave(2, 0)[:, None] if lse == "sparse" else torch.tensor(70)
    visible = (steps <= steps[:, None]) & (steps[:, None] < ends)
    weights = (logits - logits.masked_fill(~visible, -torch.inf).logsumexp(-1, keepdim=True)).exp()
    mass = (weights.tril(-WINDOW).pow(order).sum(1) / (70 - steps - WINDOW).clamp(min=1)).pow(1 / order)
    assert_close(attend.features[0, 1].target[0].double(), (1e-6 + mass).log().view(2, 2, 70).amax(1))


@pytest.mark.parametrize("scorer", ["mlp", "mlstm"])
def test_nothing_crosses_a_packed_boundary_or_padding(scorer):
    network, first, second = distiller(scorer=scorer, protect_prompt=True), document(60), document(90, 1, 20)
    alone = [gradients(network, collate([[each]]))[1] for each in (first, second)]
    for rows, share in (([[first, second]], 28 / (28 + 58)), ([[first], [second]], 0.5)):
        expected = {name: share * alone[0][name] + (1 - share) * alone[1][name] for name in alone[0]}
        torch.testing.assert_close(gradients(network, collate(rows))[1], expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid", "nemotron_h", "jamba", "falcon_h1"])
@torch.no_grad()
def test_no_recurrent_state_crosses_a_packed_boundary(family):
    network, second = distiller(f"tiny:{family}"), document(50, 1)
    packed, alone = (
        hidden_states(network.models.student, batch, network.method.sparse_pass(batch))
        for batch in (collate([[document(40), second]]), collate([[second]]))
    )
    assert_close(packed[:, 40:90], alone[:, :50])


@pytest.mark.parametrize("scorer", ["mlp", "mlstm"])
def test_recomputation_changes_nothing(scorer):
    batch, calls = collate([[document(60), document(90, 1)]]), []
    network = distiller(scorer=scorer, activation_checkpointing=True)
    network.models.student.model.layers[1].self_attn.q_proj.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(gradients(network, batch), gradients(distiller(scorer=scorer), batch))
    assert len(calls) == 3  # Teacher, student, and the student again.


def test_kept_features_skip_the_backbone_for_every_scorer_that_reads_the_same(tmp_path):
    settings = {"kl_weight": 0, "hidden_state": False, "keep_features": str(tmp_path)}
    batch, network = collate([[document(90)]]), distiller(**settings)
    assert "1 documents take 29.4 kB" in network.method.store.plan(batch.input_ids)
    first = gradients(network, batch)
    # Inputs are kept in bf16.
    torch.testing.assert_close(
        first, gradients(distiller(kl_weight=0, hidden_state=False), batch), atol=1e-3, rtol=0
    )
    assert 27_360 < next(tmp_path.iterdir()).stat().st_size < 29_400
    for other in (distiller(scorer="mlstm", **settings), network):
        other.models.student = None
        again = gradients(other, batch)
    torch.testing.assert_close(again, first)
    for other in (distiller("tiny:qwen3", **settings), distiller(**settings | {"hidden_state": True})):
        assert "29.4 kB are still to be written" in other.method.store.plan(batch.input_ids)


def test_kept_features_stay_under_their_limit_which_changes_no_result(tmp_path):
    batch, results = collate([[document(length)] for length in (90, 91, 92)]), []
    documents = [batch.input_ids[span.row, span.start : span.stop] for span in batch.spans]
    for limit, files in ((0, 0), ("70kB", 2), ("70kB", 2), ("1MB", 3)):
        network = distiller(kl_weight=0, keep_features=str(tmp_path), keep_features_limit=limit)
        assert (f"{3 - files} more would take" in network.method.store.plan(documents)) == (files < 3)
        results.append(gradients(network, batch))
        assert len(list(tmp_path.iterdir())) == files
        torch.testing.assert_close(results[-1], results[0], atol=0, rtol=0)
    network = distiller("tiny:qwen3", kl_weight=0, keep_features=str(tmp_path), keep_features_limit="100kB")
    assert "3 more would take" in network.method.store.plan(documents)
    network = distiller(kl_weight=0, keep_features=str(tmp_path), keep_features_limit="100kB")
    assert "1 more would take" in network.method.store.plan([documents[0][:80], *documents])


def test_an_exponential_lifetime_centres_the_scores():
    network, batch = distiller(lifetime="exponential", kl_weight=0), collate([[document(100)]])
    linear = distiller(kl_weight=0)
    linear.scorer.load_state_dict(network.scorer.state_dict())
    for each in (network, linear):
        each.scorer.hidden.bias.data += 30
    assert network(batch)["loss"] > linear(batch)["loss"] + 0.01
