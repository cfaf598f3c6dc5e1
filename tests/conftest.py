import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from tiers import TIERS

TESTS = Path(__file__).parent

os.environ["HF_HUB_OFFLINE"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True, scope="session")
def private_datasets_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    os.environ["HF_DATASETS_CACHE"] = str(folder)
    if "datasets" in sys.modules:
        sys.modules["datasets"].config.HF_DATASETS_CACHE = folder


@pytest.fixture(autouse=True, scope="session")
def private_assets_cache(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("assets"))
    os.environ["HF_ASSETS_CACHE"] = folder
    if "huggingface_hub.constants" in sys.modules:
        sys.modules["huggingface_hub.constants"].HF_ASSETS_CACHE = folder


def pytest_configure():
    # Tiny models gain nothing from threads, and the test workers share the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def missing_packages():
    names = (
        "pydantic",
        "jsonargparse",
        "docstring_parser",
        "rich",
        "scipy",
        "matplotlib",
        "datasets",
        "peft",
        "psutil",
    )
    return [name for name in names if find_spec(name) is None]


def pytest_ignore_collect(collection_path, config):
    selection = config.option.markexpr
    if selection == "gpu" and missing_packages():
        # A bare GPU machine can run the kernels' tests, though it cannot import the rest.
        if "kernels" not in (collection_path.name, collection_path.parent.name):
            return True
    elif selection in TIERS and collection_path.match("test_*.py"):
        # Importing the other files would cost each worker seconds.
        files = {TESTS / entry.partition("::")[0] for entry in TIERS[selection]}
        if collection_path not in files:
            return True
    return None


# First, so that `-m` sees the markers.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the first case of each test that a tier lists."""
    seen = set()
    for item in items:
        if item.get_closest_marker("slow") or item.get_closest_marker("gpu"):
            continue
        test = item.nodeid.removeprefix("tests/").partition("[")[0]
        if test in seen:
            continue
        seen.add(test)
        file = test.partition("::")[0]
        for marker, entries in TIERS.items():
            if test in entries or file in entries:
                item.add_marker(marker)


def pytest_report_header(config):
    if config.option.markexpr == "gpu" and missing_packages():
        return f"Only the kernels are tested: the rest needs {', '.join(missing_packages())}."
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
