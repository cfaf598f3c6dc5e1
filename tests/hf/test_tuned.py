"""Exports that change the backbone, and the gated policy."""

import pytest
import torch
from support import BUDGET, WINDOW, assert_close, attach, feed, greedy, masked_logits, tokens, visibility
from transformers import CompileConfig

from kvpop import KvpopError
from kvpop.data import Document, collate
from kvpop.export import Export, ExportConfig, read_export, write_export
from kvpop.hf.head import OutputHead
from kvpop.hf.tiny import FAMILIES, tiny_model
from kvpop.scorers import ScorerPolicy
from kvpop.train.distiller import Distiller
from kvpop.train.models import hidden_states
from kvpop.train.recipe import Recipe


@pytest.mark.parametrize(
    ("family", "backbone"),
    [
        *((family, "lora") for family in FAMILIES),
        ("llama", "full"),
        ("gemma3_text", "full"),
        ("gpt_oss", "full"),
    ],
)
@torch.no_grad()
def test_weights_apply_inside_the_block_and_nowhere_else(family, backbone, tmp_path):
    torch.manual_seed(0)
    recipe = Recipe(f"tiny:{family}", BUDGET, window=WINDOW, backbone=backbone, lora_rank=4, lora_alpha=8)
    network, model, batch = (
        Distiller(recipe),
        tiny_model(family),
        collate([[Document("", tokens(60)[0], None)]]),
    )
    student, dense = network.models.student, model(batch.input_ids).logits
    weights = {
        name: w.add_(torch.randn_like(w) / 20) for name, w in student.named_parameters() if w.requires_grad
    }
    config = ExportConfig(
        backbone=network.identity,
        scorer=recipe.scorer_config(),
        budget=recipe.even_budget(),
        tuning=backbone,
        lora_scale=2,
    )
    write_export(Export(config, network.scorer, weights), tmp_path)
    teacher, head = network.method.teach(batch)
    assert_close(head.log_probs(teacher[0]), dense[0].log_softmax(-1))
    with attach(model, tmp_path) as cache:
        logits = feed(model, cache, batch.input_ids, 60)
    expected = OutputHead.of(student).log_probs(
        hidden_states(student, batch, network.method.sparse_pass(batch))
    )
    assert_close(logits.log_softmax(-1), expected)
    assert not torch.allclose(logits[:, :BUDGET], dense[:, :BUDGET], atol=0.01)
    assert torch.equal(model(batch.input_ids).logits, dense)
    if backbone == "full":
        fine_tune = tiny_model(family, seed=1)
        with (
            pytest.raises(KvpopError, match="would replace"),
            attach(fine_tune, tmp_path, allow_other_weights=True),
        ):
            pass


@pytest.fixture(params=["llama", "gemma3_text"])
def gated(request):
    torch.manual_seed(0)
    network = Distiller(Recipe(f"tiny:{request.param}", BUDGET, window=WINDOW, scorer="dms"))
    network.scorer.weight.data.normal_(0, 0.05)
    return network, tiny_model(request.param), ScorerPolicy(network.scorer, network.recipe.even_budget())


@torch.no_grad()
def test_a_gated_cache_grows_and_reports_its_real_peak(gated):
    network, model, policy = gated
    batch = collate([[Document("", tokens(120)[0], None)]])
    decoded, seen = visibility(model, policy, batch.input_ids)
    with attach(model, policy) as cache:
        chunked = feed(model, cache, batch.input_ids, 47)
    assert BUDGET < seen.sum(-1).max() == cache.peak_slots[0] < 120
    student = network.models.student
    for logits in (
        decoded,
        chunked,
        student.lm_head(hidden_states(student, batch, network.method.hard_pass(batch))),
    ):
        assert_close(logits, masked_logits(model, batch.input_ids, seen))


def test_gated_rows_do_not_disturb_each_other(gated):
    _, model, policy = gated
    input_ids = tokens(90, rows=2)
    with attach(model, policy) as cache:
        together = greedy(model, cache, input_ids)[1]
        cache.reset()
        assert_close(greedy(model, cache, input_ids[1:])[1], together[1:])


def test_dms_learns_to_evict_the_wanted_share():
    torch.manual_seed(0)
    network = Distiller(Recipe("tiny:llama", BUDGET, window=WINDOW, scorer="dms", score_weight=10))
    optimizer, batch = (
        torch.optim.Adam(network.scorer.parameters(), 1e-3),
        collate([[Document("", tokens(64)[0], None)]]),
    )
    assert network.validate(batch)["evicted"] == 0
    for step in range(60):
        optimizer.zero_grad()
        network(batch, step)["loss"].backward()
        optimizer.step()
    assert network.validate(batch)["evicted"] == pytest.approx(0.5, abs=0.12)


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_step_is_not_reused_under_another_adapter(model, trained, tmp_path):
    plain, name = read_export(trained["mlp"]), "model.layers.0.mlp.up_proj"
    weights = {
        f"{name}.lora_A.default.weight": torch.ones(2, 64),
        f"{name}.lora_B.default.weight": torch.ones(128, 2),
    }
    write_export(Export(plain.config.model_copy(update={"tuning": "lora"}), plain.scorer, weights), tmp_path)
    config = CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True
    torch._dynamo.reset()
    for export in (trained["mlp"], tmp_path):
        with attach(model, export) as cache:
            _, expected = greedy(model, cache, tokens(40))
            cache.reset()
            assert_close(
                greedy(model, cache, tokens(40), compile_config=config, disable_compile=False)[1], expected
            )
