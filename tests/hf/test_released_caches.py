"""Caches that earlier releases saved."""

import runpy
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import assert_close

FOLDER = Path(__file__).parents[1] / "fixtures" / "cache-v1"
WRITER = runpy.run_path(str(FOLDER / "write.py"))


@pytest.mark.parametrize("case", WRITER["CASES"])
def test_version_1_gives_the_logits_it_gave_then_also_once_saved_again(case, tmp_path):
    model, block = WRITER["attached"](case)
    with block as cache:
        cache.load(FOLDER / f"{case}.safetensors")
        cache.save(tmp_path / "again")
        for _ in range(2):
            assert_close(WRITER["go_on"](model, cache, case), load_file(FOLDER / "logits.safetensors")[case])
            cache.load(tmp_path / "again")
