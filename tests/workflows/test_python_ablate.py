from pathlib import Path
from types import SimpleNamespace

import pytest

from kvpop import KvpopError
from kvpop.workflows.ablate import ablate


def test_a_grid_that_began_in_fp32_goes_on_in_it(monkeypatch):
    def first_flags(variants, fit):
        """Of the first run, which makes its folder and stops."""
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
                validation=["builtin:held-out"],
                output="out",
            )
        return flags

    fresh = first_flags({"old": {}}, {})
    in_fp32 = first_flags({"old": {}}, {"trainer.precision": "32-true"})
    assert "trainer.precision" not in fresh
    assert fresh["trainer.default_root_dir"] != in_fp32["trainer.default_root_dir"]
    assert first_flags({"old": {}}, {}) == in_fp32
    assert first_flags({"new": {"model.scorer": "mlstm"}, "old": {}}, {})["trainer.precision"] == "32-true"
