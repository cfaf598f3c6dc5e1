from dataclasses import asdict
from pathlib import Path

import pytest
import yaml
from support import untrained_export

import kvpop
from kvpop.export.hub import locate_export
from kvpop.hf.tiny import tiny_model
from kvpop.loading import load_policy
from kvpop.train.recipe import Recipe


def test_the_shipped_scorers_are_small_and_come_from_the_default_recipe():
    config = load_policy("pretrained").export.config
    settings = yaml.safe_load((Path(__file__).parents[2] / "configs" / "smollm2-pretrained.yaml").read_text())
    assert config.training["config"]["model"] == asdict(Recipe(**settings["model"]))
    assert sum(file.stat().st_size for file in locate_export("pretrained").iterdir()) < 10_000_000


@pytest.mark.parametrize("slots", [37, 128, 256, 5000])
def test_their_heads_together_keep_to_any_budget(slots):
    loaded = load_policy("pretrained")
    budget = loaded.budget(slots, None, None, None)
    assert (budget.window, budget.protect_prompt) == (32, False)
    assert slots - 1 < budget.head_slots(loaded.export.config.backbone.shape).double().mean() <= slots


def test_an_export_of_the_same_name_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    untrained_export(tiny_model(), "mlp", tmp_path / "pretrained")
    with pytest.raises(kvpop.KvpopError, match=r"Write \./pretrained"):
        load_policy("pretrained")
    for own in ("./pretrained", Path("pretrained")):
        assert "SmolLM2" not in load_policy(own).export.config.backbone.name


def test_they_refuse_another_model_by_name():
    with (
        pytest.raises(kvpop.KvpopError, match="SmolLM2-135M-Instruct"),
        kvpop.attach(tiny_model(), "pretrained"),
    ):
        pass
