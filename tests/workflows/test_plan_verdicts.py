"""What `kvpop.plan` says of a model from its config alone."""

import json

import pytest
from transformers import AutoConfig

import kvpop
from kvpop.cli.main import main


def folder_of(tmp_path, family, **settings):
    AutoConfig.for_model(family, **settings).save_pretrained(tmp_path)
    return tmp_path


def test_all_of_a_dense_models_state_can_shrink():
    plan = kvpop.plan("tiny:llama")
    assert (plan.shrinkable, plan.training_refusal, plan.serving_refusal) == (1, None, None)
    assert "all of a request's state can shrink.\nIt can be trained and served." in str(plan)


def test_a_hybrids_share_is_the_headline(tmp_path):
    # Jamba v0.1: 4 layers with 8 KV heads of 128, and 28 Mamba layers of 8,192 channels.
    plan = kvpop.plan(folder_of(tmp_path, "jamba"), length=4096)
    tokens = 4096 * 4 * 8 * 128 * 2 * 2
    state = 28 * 8192 * (4 * 2 + 16 * 4)
    assert plan.sizes[0].nbytes == tokens + state
    assert plan.shrinkable == pytest.approx(tokens / (tokens + state))
    assert str(plan).splitlines()[0].endswith("at 4,096 tokens: 80.3% of a request's state can shrink.")
    assert all(size.nbytes > state for size in plan.sizes)


@pytest.mark.parametrize(
    ("family", "length", "share"), [("gemma3_text", 192, 0.8), ("gemma3_text", 40, 1), ("mistral", 192, 1)]
)
def test_sliding_windows_beside_longer_layers_are_not_counted(family, length, share):
    plan = kvpop.plan(f"tiny:{family}", length=length)
    assert plan.shrinkable == pytest.approx(share)
    assert ("only under a budget below 48" in str(plan)) == (share < 1)


def test_the_json_has_what_python_has(capsys):
    main(["plan", "tiny:falcon_h1", "--length", "500", "--json"])
    printed = json.loads(capsys.readouterr().out)
    plan = kvpop.plan("tiny:falcon_h1", length=500)
    assert 0 < printed["shrinkable"] == plan.shrinkable < 1
    assert (printed["training_refusal"], printed["serving_refusal"]) == (None, plan.serving_refusal)
    assert [size["nbytes"] for size in printed["sizes"]] == [size.nbytes for size in plan.sizes]


def test_the_servers_reason_is_passed_on(monkeypatch):
    monkeypatch.setattr("kvpop.workflows.plan.refusal", lambda config: f"No {config.model_type}.")
    plan = kvpop.plan("tiny:llama")
    assert (plan.training_refusal, plan.serving_refusal) == (None, "No llama.")
    assert "It can be trained, but not served: No llama." in str(plan)


def test_a_model_that_cannot_be_trained_gets_that_answer(tmp_path, capsys):
    folder = folder_of(tmp_path, "deepseek_v3")
    plan = kvpop.plan(folder)
    assert "its attention is latent" in plan.training_refusal and plan.serving_refusal and not plan.sizes
    main(["plan", str(folder)])
    assert capsys.readouterr().out == f"{folder} cannot be trained or served.\n{plan.training_refusal}\n"
    with pytest.raises(kvpop.KvpopError, match="its attention is latent"):
        kvpop.plan(folder, policy="streaming", data="builtin:code", max_kl=0.1)


def test_a_folder_without_a_model_is_still_an_error(tmp_path):
    with pytest.raises(kvpop.KvpopError, match="Cannot load the model"):
        kvpop.plan(tmp_path)
