"""What `--config` reads."""

import json
from pathlib import Path

import pytest

from kvpop.cli.options import parse
from kvpop.cli.plan import SIGNATURES
from kvpop.eval.settings import GROUPS
from kvpop.named_configs import SUITES
from kvpop.workflows.ablate import ablate


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("signatures", "others", "single"),
    [
        (GROUPS, {}, {"policy": "h2o", "budget": 48, "memory": "6MB", "bits": 4, "seed": 1, "task": "kl"}),
        (GROUPS, {"policy": ["h2o"]}, {"against": "h2o", "data": "[old]", "limit": 2, "device": "cpu"}),
        (SIGNATURES, {"model": "tiny:llama"}, {"budget": 48, "bits": 4, "data": "a.txt"}),
        ([ablate], {"variants": {"a": {}}, "output": "out"}, {"seed": 0, "train": "a", "validation": "b"}),
    ],
)
def test_a_single_value_needs_no_list(signatures, others, single):
    Path("run.yaml").write_text(json.dumps(others | single), encoding="utf-8-sig")
    parsed = parse(signatures, "command", ["--config", "run.yaml"])
    assert {name: parsed[name] for name in single} == {name: [value] for name, value in single.items()}


def test_python_reads_a_config_as_the_commands_do():
    Path("run.yaml").write_text("temperature: 1e-1\noutput: 2025-01-02\n")
    assert SUITES.read("run.yaml") == {"temperature": 0.1, "output": "2025-01-02"}


def test_a_key_without_a_value_has_its_default():
    Path("run.yaml").write_text("policy: h2o\nbudget:\nlength:\noutput:\n")
    assert parse(GROUPS, "eval", ["--config", "run.yaml"]) == parse(GROUPS, "eval", ["--policy", "h2o"])


def test_a_config_without_settings_is_refused(refused):
    Path("run.yaml").write_text("# To do\n")
    assert "has no settings" in refused("eval", "--config", "run.yaml")
