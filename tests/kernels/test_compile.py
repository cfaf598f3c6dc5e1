import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import kvpop

# The most that one block may use. Code for sm_80 must also fit sm_86, which has less than an A100.
SHARED_BYTES = {75: 64 * 1024, 80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
KERNELS = 22
SCORERS_MATMULS = ("_hidden_kernel", "_recall_kernel")


def run_python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    roots = [str(Path(kvpop.__file__).parents[1]), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, roots))
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "capability", [pytest.param(each, marks=() if each == 90 else pytest.mark.slow) for each in SHARED_BYTES]
)
def test_kernels_compile_within_the_cards_resources(capability):
    pytest.importorskip("triton")
    output = run_python(Path(__file__).with_name("compile_kernels.py"), str(capability))
    reports = [json.loads(line) for line in output.splitlines()]
    assert len({report["kernel"] for report in reports}) == KERNELS
    for report in reports:
        assert report["shared"] <= SHARED_BYTES[capability], report
        if capability < 80:
            continue  # Triton uses no tensor cores there. It has to run, not to be fast.
        assert report["spilled"] == 0, report
        constants = report["constants"]
        name = report["kernel"].rpartition(".")[2]
        rounds = bool(constants.get("BITS")) and name != "list_kernel"
        assert report["tensor_cores"] == ("BLOCK_K" in constants or rounds or name in SCORERS_MATMULS), report
        if name in ("split_kernel", "chunk_kernel"):
            assert report["loads_ahead"], report


def test_importing_the_kernels_loads_neither_triton_nor_numba():
    loaded = run_python("-c", "import sys, kvpop.kernels; print(*sys.modules)").split()
    assert not {"triton", "numba"} & set(loaded)
