"""Runs the checks in a process of their own, since the device cannot be added once torch is imported."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parent


@pytest.mark.skipif(
    torch.backends.cuda.is_built(), reason="the pretend device needs a torch built without CUDA"
)
@pytest.mark.skipif(sys.platform != "linux", reason="the pretend device builds only on Linux")
@pytest.mark.skipif(not (shutil.which("g++") or os.environ.get("CI")), reason="the pretend device needs g++")
def test_on_the_pretend_device(tmp_path):
    checks = sorted(FOLDER.glob("check_*.py"))
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'checks'}"]
    command = [sys.executable, "-m", "tests.pretend_cuda", *checks, *options]
    done = subprocess.run(command, cwd=FOLDER.parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
