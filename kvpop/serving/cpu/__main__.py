"""`python -m kvpop.serving.cpu` installs vLLM for a CPU into this environment: about 4 GB, in some minutes."""

import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from kvpop.serving import TESTED_VLLM
from kvpop.serving.cpu.compile_kernels import compile_kernels

_TORCH = "2.13.0"
_TORCHVISION = "0.28.0"
_BUILD_TOOLS = ("setuptools>=77,<81", "setuptools-scm", "setuptools-rust", "wheel", "packaging", "regex")
# A package of its own, so that vLLM finds this platform only where it was asked for.
_PLUGIN = """
[project]
name = "kvpop-cpu-platform"
version = "0"

[project.entry-points."vllm.platform_plugins"]
kvpop_cpu = "kvpop_cpu_platform:platform"

[tool.setuptools]
packages = ["kvpop_cpu_platform"]
package-data = { kvpop_cpu_platform = ["*.so", "vision/**/*.py"] }
"""


def install(scratch: Path) -> None:
    release = f"vllm=={TESTED_VLLM}"
    plugin = scratch / "plugin"
    print("Fetching vLLM's sources, which have its kernels for CPUs.", flush=True)
    _pip("install", *_BUILD_TOOLS)
    options = ("--no-deps", "--no-build-isolation")
    describing = {"VLLM_VERSION_OVERRIDE": TESTED_VLLM, "VLLM_TARGET_DEVICE": "empty"}
    _pip("download", *options, "--no-binary", "vllm", "--dest", scratch, release, **describing)
    with tarfile.open(scratch / f"vllm-{TESTED_VLLM}.tar.gz") as archive:
        archive.extractall(scratch, filter="data")
    sources = scratch / f"vllm-{TESTED_VLLM}"
    package = plugin / "kvpop_cpu_platform"
    package.mkdir(parents=True)
    (plugin / "pyproject.toml").write_text(_PLUGIN)
    shutil.copy(Path(__file__).with_name("vllm_entry.py"), package / "__init__.py")
    shutil.copy(Path(__file__).with_name("vllm_platform.py"), package)
    _pip(
        "install", "--no-deps", "--no-compile", "--target", package / "vision", f"torchvision=={_TORCHVISION}"
    )
    print("Compiling them.", flush=True)
    compile_kernels(sources, package / "kernels.so")
    print("Installing vLLM, without what only a GPU needs.", flush=True)
    _pip(
        "install",
        "--no-compile",
        "-r",
        sources / "requirements/common.txt",
        "numba==0.65.0",
        f"torch=={_TORCH}",
    )
    _pip("install", "--no-compile", *options, release, plugin)
    print("`kvpop serve` now runs on this CPU.")


def _pip(*arguments: object, **variables: str) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", *map(str, arguments)]
    subprocess.run(command, env=os.environ | variables, check=True)


def _obstacle() -> str:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "This works only on Linux for x86."
    if not (shutil.which("g++") and Path("/usr/include/numa.h").exists()):
        return "vLLM's kernels need g++ and libnuma. Run: apt-get install g++ libnuma-dev"
    if version("torch").partition("+")[0] != _TORCH:
        return f"vLLM {TESTED_VLLM} needs torch {_TORCH}. Run: pip install torch=={_TORCH}"
    return ""


if __name__ == "__main__":
    if problem := (__doc__ if sys.argv[1:] else _obstacle()):
        sys.exit(problem)
    with tempfile.TemporaryDirectory() as folder:
        try:
            install(Path(folder))
        except subprocess.CalledProcessError:
            sys.exit("The step above failed. Fix what it names, and run this again.")
