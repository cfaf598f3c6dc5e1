#!/usr/bin/env bash
# Makes an environment in which vLLM's official release runs on an x86 CPU: install.sh FOLDER
# vLLM's files stay as they are. It needs g++ and libnuma-dev, about 4 GB, and about five minutes.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
root=$here/../../..
version=$(sed -n 's/^vllm = \["vllm==\(.*\)"\]$/\1/p' "$root/pyproject.toml")
[ -e /usr/include/numa.h ] || { echo "vLLM's kernels need libnuma. Run: apt-get install libnuma-dev" >&2; exit 2; }
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"${PYTHON:-python3}" -m venv "$1"
python=$1/bin/python
install() { "$python" -m pip install --quiet --no-compile -c "$root/constraints.txt" "$@"; }
install torch 'setuptools>=77,<81' setuptools-scm setuptools-rust wheel packaging numpy regex
# The sources have the kernels, and the requirements that do not depend on CUDA.
VLLM_VERSION_OVERRIDE=$version VLLM_TARGET_DEVICE=empty "$python" -m pip download --quiet --no-deps \
    --no-build-isolation --no-binary vllm --dest "$scratch" "vllm==$version"
tar -xf "$scratch/vllm-$version.tar.gz" -C "$scratch"
cp -r "$here" "$scratch/platform"
"$python" "$here/compile_kernels.py" "$scratch/vllm-$version" "$scratch/platform/kvpop_cpu_platform/kernels.so"
install -r "$scratch/vllm-$version/requirements/common.txt" numba==0.65.0 pytest -e "$root"
install --no-deps --no-build-isolation "vllm==$version" "$scratch/platform"
