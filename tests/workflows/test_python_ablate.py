from pathlib import Path
from types import SimpleNamespace

import pytest

from kvpop import KvpopError
from kvpop.train.config import TrainConfig
from kvpop.train.description import describe_training
from kvpop.workflows.ablate import ablate


@pytest.fixture
def first_flags(monkeypatch):
    """Return the flags of a grid's first run, which makes its folder and stops."""
    Path("t.txt").write_text("A short text, over and over. " * 40)

    def run_grid(variants, fit):
        flags = {}

        def start(command, check):
            flags.update(flag.removeprefix("--").split("=", 1) for flag in command[4:])
            Path(flags["trainer.default_root_dir"]).mkdir(parents=True, exist_ok=True)
            return SimpleNamespace(returncode=1)

        monkeypatch.setattr("kvpop.workflows.ablate.subprocess", SimpleNamespace(run=start))
        with pytest.raises(KvpopError, match="Training in"):
            ablate(
                variants=variants,
                fit={"config": "debug"} | fit,
                train=["t.txt"],
                validation=["t.txt"],
                output="out",
            )
        return flags

    return run_grid


@pytest.mark.parametrize(
    ("changes", "folder"), [({}, "old-10dcc5e9"), ({"model.scorer": "dms"}, "old-e2a67c52")]
)
def test_the_folder_of_an_earlier_release_is_found(first_flags, changes, folder):
    """The second began in fp32."""
    Path("out/runs", folder).mkdir(parents=True)
    assert first_flags({"old": changes}, {})["trainer.default_root_dir"] == f"out/runs/{folder}/seed-0"
    assert folder not in first_flags({"old": changes}, {"model.scorer_lr": 1})["trainer.default_root_dir"]


def test_no_setting_is_forgotten_in_a_folders_name():
    settings = TrainConfig.from_settings({"model.name": "tiny:llama", "data.train": "t.txt"}).plain_settings()
    ours = {name for name in settings if name.startswith(("model.", "data."))}
    described = set(describe_training(settings))
    # These change no scorer, or only through the tokens.
    assert ours - described == {"model.keep_features_limit", "data.train_pool", "data.validation_limit"}
    assert described <= set(settings)


def test_a_grid_that_began_in_fp32_goes_on_in_it(first_flags):
    fresh = first_flags({"old": {}}, {})
    in_fp32 = first_flags({"old": {}}, {"trainer.precision": "32-true"})
    assert "trainer.precision" not in fresh
    assert fresh["trainer.default_root_dir"] != in_fp32["trainer.default_root_dir"]
    assert first_flags({"old": {}}, {}) == in_fp32
    assert first_flags({"new": {"model.scorer": "mlstm"}, "old": {}}, {})["trainer.precision"] == "32-true"
