import csv
import math
import os
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import fit

from kvpop.export import read_export
from kvpop.named_configs import PRESETS
from kvpop.train.checkpoint import export_checkpoint, read_checkpoint
from kvpop.train.recipe import Recipe

ROOT = Path(__file__).parent.parent
# Ablations have another schema, and the preset paper goes on top of another config.
CONFIGS = [
    *sorted(path for path in (ROOT / "configs").rglob("*.yaml") if path.parent.name != "ablations"),
    *(path for name, path in PRESETS.paths.items() if name != "paper"),
]
# The others differ from one of these only in the model and the budget, which the tiny run replaces.
DISTINCT = [path for path in CONFIGS if not re.match(r"qwen3-(8b|4b-88)-", path.stem)]
FAMILIES = {"Qwen/Qwen3-": "qwen3", "HuggingFaceTB/SmolLM2-": "llama", "tiny:llama": "llama"}
SMALL = {
    "model.budget": 24,
    "model.window": 8,
    "model.calibration_documents": 1,
    "data.train": "chats.jsonl",
    "data.validation": "[]",
    "data.length": 48,
    "data.validation_limit": 1,
    "trainer.accelerator": "cpu",
    "trainer.devices": 1,
    "trainer.max_steps": 2,
    "trainer.enable_progress_bar": False,
}
# The shape of a row of Nemotron-Math v2.
CHAT = (
    '{"uuid": "N", "tools": [], "messages": [{"role": "user", "content": "N + 0?", "reasoning_content": null}, '
    '{"role": "assistant", "content": "N", "reasoning_content": "Adding nothing leaves N."}]}\n'
)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A folder with data. FSDP2 leaves a process group and its variables behind, even with one rank."""
    monkeypatch.chdir(tmp_path)
    Path("chats.jsonl").write_text("".join(CHAT.replace("N", str(number)) for number in range(6)))
    with mock.patch.dict(os.environ):
        yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("path", DISTINCT, ids=lambda path: path.stem)
def test_every_recipe_trains_a_tiny_model_of_its_family(path, workplace):
    config = PRESETS.read(path)
    recipe, batches = Recipe(**config["model"]), config["trainer"].get("accumulate_grad_batches", 1)
    assert config["data"]["length"] > recipe.budget
    assert config["trainer"]["val_check_interval"] % batches == 0
    (family,) = (family for prefix, family in FAMILIES.items() if recipe.name.startswith(prefix))
    flags = {**SMALL, "model.name": f"tiny:{family}", "trainer.accumulate_grad_batches": min(batches, 2)}
    if recipe.init_from is not None:
        flags["model.init_from"] = "null"

    run = fit([f"--config={path}", *(f"--{name}={value}" for name, value in flags.items())])

    with next(Path().rglob("metrics.csv")).open() as file:
        logged = {name: float(value) for row in csv.DictReader(file) for name, value in row.items() if value}
    # The gates of dms start open, so two steps need not change the output.
    assert 0 < logged["train/score_loss" if recipe.scorer == "dms" else "val/kl"] < math.inf
    assert run.checkpoint == Path(config["trainer"]["default_root_dir"]) / "run-1.ckpt"
    checkpoint = read_checkpoint(run.checkpoint)
    export_checkpoint(checkpoint, Path("scorers"))
    export = read_export(Path("scorers"))
    assert checkpoint["global_step"] == 2
    assert (export.config.scorer.kind, bool(export.weights)) == (recipe.scorer, recipe.backbone != "frozen")
    assert any(state["exp_avg"].any() for state in checkpoint["optimizer_states"][0]["state"].values())


def test_no_two_recipes_share_a_folder():
    folders = [PRESETS.read(path)["trainer"]["default_root_dir"] for path in CONFIGS]
    assert len(set(folders)) == len(folders)


def test_the_paper_recipes_and_baselines_are_what_their_names_say():
    paths = [path for path in CONFIGS if path.parent.name in ("paper", "baselines")]
    assert len(paths) == 12
    shared = []
    for path in paths:
        size, compression, scorer = re.fullmatch(r"qwen3-(\w+)-(\d+)-(\w+)", path.stem).groups()
        config = PRESETS.read(path)
        model, data, trainer = config["model"], config["data"], config["trainer"]
        assert model.pop("name") == {"4b": "Qwen/Qwen3-4B-Instruct-2507", "8b": "Qwen/Qwen3-8B"}[size]
        assert round(100 * (1 - model.pop("budget") / data["length"])) == int(compression)
        assert model.pop("scorer") == scorer
        if path.parent.name == "paper":
            method = PRESETS.read("paper")["model"]
            # A trained backbone has no gates and no KL stage, and keeps no features.
            del method["gate_temperature"]
            assert all(model.pop(key) == value for key, value in method.items() if value is not None)
        model.pop("scorer_lr", None)
        assert trainer.pop("default_root_dir") == f"runs/{path.stem}"
        assert trainer["devices"] * trainer["accumulate_grad_batches"] * data["batch_size"] == 128
        shared.append(config)
    assert all(config == shared[0] for config in shared)


def test_the_docs_give_the_formulas_memory_for_their_recipes():
    table_row = runpy.run_path(str(ROOT / "train" / "estimate_memory.py"))["table_row"]
    page = (ROOT / "docs/how-to/several-gpus.md").read_text()
    rows = [table_row(path) for path in CONFIGS if path.stem.startswith("qwen3")]
    shown = re.findall(r"(?m)^\| `qwen3.*", page)
    assert len(shown) == 3 and set(shown) <= set(rows)
