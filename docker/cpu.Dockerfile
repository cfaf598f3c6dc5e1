# From the repository's root: docker build -f docker/cpu.Dockerfile -t kvpop:cpu .
FROM python:3.11-slim-bookworm

# torch.compile builds its CPU kernels at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /opt/kvpop
COPY constraints.txt .
# The default index has only the CUDA build, which is several GB larger.
RUN python3 -m venv /opt/venv && pip install -c constraints.txt --index-url https://download.pytorch.org/whl/cpu torch

COPY . .
RUN pip install -c constraints.txt ".[lm-eval]"

# Everything that a run writes lands in the one folder to mount, whichever user runs it.
ENV HOME=/workspace USER=kvpop
WORKDIR /workspace
CMD ["kvpop", "--help"]
