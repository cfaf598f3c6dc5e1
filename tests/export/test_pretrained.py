import zlib
from pathlib import Path

import pytest
import yaml
from support import assert_close, budget_of, feed, tokens, untrained_export

import kvpop
from kvpop.export import bundled, read_export
from kvpop.export.bundled import FOLDER, bundled_export, exports_for
from kvpop.export.card import OWN_TEXT
from kvpop.hf.tiny import tiny_model
from kvpop.loading import load_policy
from kvpop.migrations.identities import released_policy
from kvpop.policy import Allocation
from kvpop.train.recipe import Recipe

ROOT = Path(kvpop.__file__).parent / "pretrained"
CONFIGS = Path(__file__).parents[2] / "configs" / "pretrained"


@pytest.mark.parametrize("path", sorted(CONFIGS.iterdir()), ids=lambda path: path.stem)
def test_each_model_finds_the_scorers_that_its_config_trained(path):
    config = read_export(ROOT / path.stem).config
    assert Recipe(**config.training["config"]["model"]) == (
        Recipe(**yaml.safe_load(path.read_text())["model"])
    )
    assert bundled_export(config.backbone.shape) == ROOT / path.stem


@pytest.mark.parametrize("name", ["smollm2-135m-instruct", "granite-4.0-350m", "smollm3-3b"])
def test_the_others_come_from_the_command_with_no_data(name):
    config = read_export(ROOT / name).config
    assert config.training["config"]["data"]["train"] == [OWN_TEXT]
    assert f"`kvpop fit {config.backbone.name}`" in (ROOT / name / "README.md").read_text()
    assert bundled_export(config.backbone.shape) == ROOT / name


def test_they_leave_the_wheel_under_45_megabytes():
    """A wheel deflates each file. The rest of the package takes under a megabyte."""
    files = [file for file in ROOT.rglob("*") if file.is_file()]
    assert sum(len(zlib.compress(file.read_bytes())) for file in files) < 43_000_000


def test_the_released_scorers_stay_for_the_caches_that_they_filled():
    retired = exports_for(None, FOLDER / "retired")
    names = [released_policy(load_policy(folder).description) for folder in retired]
    assert names == ["mlp scorers e69a4db248f6", "mlp scorers 31c9dea837da"]


@pytest.mark.filterwarnings("ignore:.*earlier pretrained")
@pytest.mark.parametrize("policy", ["pretrained", "random@pretrained", "h2o:interval=4@pretrained"])
def test_a_saved_cache_goes_on_with_the_scorers_that_have_since_been_replaced(policy, tmp_path, monkeypatch):
    model, text, root = tiny_model(), tokens(120), tmp_path / "bundled"
    monkeypatch.setattr(bundled, "FOLDER", root)
    untrained_export(model, "mlstm", root / "tiny", Allocation.of([[1, 4], [3, 2]]))
    with kvpop.attach(model, policy, 40, window=8, protect_prompt=False) as cache:
        cache.prefill(text[:, :80])
        cache.save(tmp_path / "cache")
        expected = feed(model, cache, text[:, 80:], 7)
    (root / "retired").mkdir()
    (root / "tiny").rename(root / "retired" / "tiny-2")
    untrained_export(model, "mlp", root / "retired" / "tiny", Allocation.of([[2, 1], [1, 5]]))
    untrained_export(model, "mlp", root / "tiny", Allocation.of([[4, 1], [1, 2]]))
    with kvpop.attach(model, policy, 40, window=8, protect_prompt=False) as cache:
        assert (feed(model, cache, text, 40)[:, 80:] - expected).abs().max() > 0.01
        for _ in range(2):
            with pytest.warns(UserWarning, match="earlier version of this policy"):
                cache.load(tmp_path / "cache")
            cache.save(tmp_path / "cache")
            assert_close(feed(model, cache, text[:, 80:], 7), expected)
    with (
        kvpop.attach(model, policy, 41, window=8) as cache,
        pytest.raises(kvpop.KvpopError, match="budget 40"),
    ):
        cache.load(tmp_path / "cache")


@pytest.mark.parametrize("slots", [37, 128, 256, 5000])
def test_their_heads_together_keep_to_any_budget(slots):
    loaded = load_policy("pretrained")
    budget = budget_of(loaded, loaded.export.config.backbone.shape, budget=slots)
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
