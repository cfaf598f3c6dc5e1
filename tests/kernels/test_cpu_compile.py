from pathlib import Path

import pytest

from kvpop import kernels
from kvpop.kernels.cpu_compile import source_digest

FOLDER = Path(kernels.__file__).parent
FAMILIES = {"paged": "paged/cpu_step.py", "sparse": "sparse/cpu_forward.py", "topk": "topk/cpu.py"}


def digests():
    source_digest.cache_clear()
    found = {family: source_digest(FOLDER / file) for family, file in FAMILIES.items()}
    source_digest.cache_clear()
    return found


def changed_since(before):
    return {family for family, digest in digests().items() if digest != before[family]}


@pytest.mark.parametrize(
    ("edited", "recompiled"),
    [
        ("paged/gpu_attend.py", set()),
        ("paged/reference.py", set()),
        ("paged/quantizer.py", set()),
        ("paged/cpu_admit.py", {"paged"}),
        ("cpu_vectors.py", {"paged", "sparse"}),
    ],
)
def test_an_edit_recompiles_only_the_kernels_that_use_the_file(edited, recompiled, monkeypatch):
    before = digests()
    read_bytes = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path) + b"\n" * (path == FOLDER / edited))
    assert changed_since(before) == recompiled


def test_a_changed_constant_recompiles_the_kernels_that_import_it(monkeypatch):
    before = digests()
    monkeypatch.setattr("kvpop.kernels.paged.quantizer.TINY", 1e-20)
    assert changed_since(before) == {"paged"}
