import os
import sys
from importlib.util import find_spec

import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True, scope="session")
def private_datasets_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    os.environ["HF_DATASETS_CACHE"] = str(folder)
    if "datasets" in sys.modules:
        sys.modules["datasets"].config.HF_DATASETS_CACHE = folder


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
    """A bare GPU machine can run the kernels' tests, though it cannot import the rest."""
    if config.option.markexpr == "gpu" and missing_packages():
        return True if {collection_path.name, collection_path.parent.name}.isdisjoint({"kernels"}) else None
    return None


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
