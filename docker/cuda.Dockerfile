# From the repository's root: docker build -f docker/cuda.Dockerfile -t kvpop:cuda .
# The devel image has nvcc for flash-attn, and the C compiler that Triton calls at run time.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

RUN apt-get update && apt-get install --yes --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /opt/kvpop
COPY constraints.txt .
# torch's CUDA version must be nvcc's.
RUN python3 -m venv /opt/venv && pip install -c constraints.txt --index-url https://download.pytorch.org/whl/cu130 torch

# Before the sources are copied, so that editing them does not repeat this long compilation.
ARG FLASH_ATTN_CUDA_ARCHS="80;90"
ARG MAX_JOBS=4
RUN pip install ninja numpy packaging psutil setuptools wheel \
    && pip install -c constraints.txt --no-build-isolation flash-attn==2.8.3.post2

COPY . .
RUN pip install -c constraints.txt ".[flash-attn,lm-eval]"

# Everything that a run writes lands in the one folder to mount, whichever user runs it.
ENV HOME=/workspace USER=kvpop
WORKDIR /workspace
CMD ["kvpop", "--help"]
