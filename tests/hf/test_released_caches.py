"""Caches that earlier releases saved."""

import runpy
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import assert_close

import kvpop

FOLDER = Path(__file__).parents[1] / "fixtures" / "cache-v1"
WRITER = runpy.run_path(str(FOLDER / "write.py"))
SECOND = FOLDER.with_name("cache-v2")
THIRD = FOLDER.with_name("release-8382917")
THIRD_WRITER = runpy.run_path(str(THIRD / "write.py"))


@pytest.mark.parametrize("case", WRITER["CASES"])
def test_version_1_gives_the_logits_it_gave_then_also_once_saved_again(case, tmp_path):
    model, block = WRITER["attached"](case)
    with block as cache:
        cache.load(FOLDER / f"{case}.safetensors")
        cache.save(tmp_path / "again")
        for _ in range(2):
            assert_close(WRITER["go_on"](model, cache, case), load_file(FOLDER / "logits.safetensors")[case])
            cache.load(tmp_path / "again")


@pytest.mark.parametrize("case", runpy.run_path(str(SECOND / "write.py"))["CASES"])
def test_version_2_gives_the_logits_it_gave_then(case):
    model, block = WRITER["attached"](case)
    with block as cache:
        cache.load(SECOND / f"{case}.safetensors")
        assert_close(WRITER["go_on"](model, cache, case), load_file(SECOND / "logits.safetensors")[case])


@pytest.mark.parametrize("case", THIRD_WRITER["CASES"])
@pytest.mark.parametrize("given", ["as then", "only the size"])
def test_version_3_gives_the_logits_it_gave_then_also_once_saved_again(case, given, tmp_path):
    build, policy, settings = THIRD_WRITER["CASES"][case]
    if given == "only the size":
        settings = {name: settings[name] for name in settings.keys() & {"budget", "memory", "window"}}
    model = build()
    with kvpop.attach(model, policy, **settings) as cache:
        cache.load(THIRD / f"{case}.safetensors")
        cache.save(tmp_path / "again")
        for _ in range(2):
            assert_close(THIRD_WRITER["go_on"](model, cache), load_file(THIRD / "logits.safetensors")[case])
            cache.reset()
            cache.load(tmp_path / "again")
