"""The examples, run outside the checkout on what the wheel holds."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT / "kvpop", folder / "source/kvpop", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    build = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        folder,
        folder / "source",
    ]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    lend_compiled_kernels(folder / "site")
    return folder / "site"


def lend_compiled_kernels(site):
    """Saves minutes. numba takes its code for a file of the same size and time."""
    for source in (ROOT / "kvpop/kernels").rglob("*.py"):
        installed = site / source.relative_to(ROOT)
        shutil.copystat(source, installed)
        (installed.parent / "__pycache__").mkdir(exist_ok=True)
        for code in (source.parent / "__pycache__").glob(f"{source.stem}.*.nb[ic]"):
            shutil.copy(code, installed.parent / "__pycache__")


def run(installed, folder, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "MASTER_PORT"}
    environment |= {"PYTHONPATH": str(installed), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-3000:]
    return done.stdout


def test_they_run_from_the_wheel_which_has_the_named_configs(installed, tmp_path):
    script = (
        "from kvpop.named_configs import *; print(PRESETS.locate('qwen3-4b-75-mlp'), SUITES.locate('kvpop'))"
    )
    assert [
        Path(path).is_relative_to(installed) for path in run(installed, tmp_path, "-c", script).split()
    ] == [True] * 2
    for name, lines, folder in (("train_and_generate", 15, "scorers"), ("own_scorer", 40, "own-scorers")):
        path = Path(shutil.copy(ROOT / "examples" / f"{name}.py", tmp_path))
        assert len(path.read_text().splitlines()) <= lines
        printed = run(installed, tmp_path, path, "tiny:llama")
        assert f"| {folder} |" in printed and "A Python generator is" in printed
