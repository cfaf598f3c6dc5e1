"""The runner that vLLM uses on a GPU, against `kvpop.attach`. The other tests get its simpler one for CPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from serving.harness import UNEVEN, assert_same, attached_replies, needs_vllm, saved_model
from support import tokens, untrained_export

from kvpop.policy import Allocation

pytestmark = needs_vllm
STEPS = 8
# With no device visible, vLLM keeps Triton, and so takes the runner that needs it.
INTERPRETED = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def on_the_gpu_runner(scratch, **job):
    path = scratch / "job.json"
    path.write_text(json.dumps(job))
    done = subprocess.run(
        [sys.executable, "-m", "serving.gpu_runner", path],
        cwd=Path(__file__).parents[1],
        env=os.environ | INTERPRETED | {"VLLM_CACHE_ROOT": str(scratch / "cache")},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return json.loads(path.read_text())


@pytest.mark.parametrize(("kind", "bits"), [("mlstm", 16), ("mlp", 4)])
def test_split_padded_and_cached_steps_equal_attach(kind, bits, tmp_path):
    model, folder = saved_model("qwen3", tmp_path / "model")
    export = untrained_export(model, kind, tmp_path / "scorers", Allocation.of(UNEVEN))
    settings = {"policy": str(export), "budget": 32, "window": 8, "bits": bits}
    prompts = [tokens(length, seed)[0].tolist() for seed, length in enumerate((1, 70, 33, 9, 50))]
    result = on_the_gpu_runner(tmp_path, folder=folder, settings=settings, prompts=prompts, steps=STEPS)

    assert result["gpu_runner"]
    # Each layer's attention stays outside the graphs.
    assert result["pieces"] == model.config.num_hidden_layers + 1
    assert result["padded_steps"]["FULL"] > 0
    assert result["padded_steps"]["PIECEWISE"] > 0
    assert result["cached"] > 0
    expected = attached_replies(model, settings, prompts, STEPS)
    assert_same(result["first"], expected)
    assert_same(result["again"], expected)
