"""Runs pytest, with this command's arguments, in a process whose torch accepts tensors on `cuda:0`."""

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

SOURCE = Path(__file__).with_name("backend.cpp")


def compiled_backend():
    """The shared library of `backend.cpp`, which is compiled once for each installation of torch."""
    torch_folder = Path(find_spec("torch").origin).parent
    digest = hashlib.sha256(f"{torch_folder} {version('torch')} {SOURCE.read_text()}".encode()).hexdigest()
    library = SOURCE.parent / "__pycache__" / f"backend-{digest[:12]}.so"
    if library.exists():
        return library
    library.parent.mkdir(exist_ok=True)
    # Another test worker may be compiling it too.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        draft = Path(folder, library.name)
        compiler = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{torch_folder}/include"]
        linker = [f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([*compiler, SOURCE, "-o", draft, *linker], check=True)
        draft.replace(library)
    return library


if __name__ == "__main__":
    # Importing torch settles which devices there are, so this must come first.
    ctypes.CDLL(os.fspath(compiled_backend()))
    sys.exit(pytest.main(sys.argv[1:]))
