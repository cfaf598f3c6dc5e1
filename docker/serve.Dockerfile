# From the repository's root: docker build -f docker/serve.Dockerfile -t kvpop:serve .
# The tag must be the release that kvpop's vllm extra names.
#
# kvpop serve listens on 127.0.0.1, which nothing outside the container reaches. Give it --host 0.0.0.0, and let -p
# say who may connect:
#   docker run --rm --gpus all --ipc host -v "$PWD:/workspace" -p 127.0.0.1:8000:8000 kvpop:serve \
#       HuggingFaceTB/SmolLM2-135M-Instruct --policy pretrained --host 0.0.0.0
# That serves this machine. -p 8000:8000 opens it to others; then add --api-key too.
FROM vllm/vllm-openai:v0.36.0

WORKDIR /opt/kvpop
COPY . .
RUN python3 -m pip install --no-cache-dir ".[vllm]"

# Downloads land in the one folder to mount, whichever user runs it.
ENV HOME=/workspace USER=kvpop
WORKDIR /workspace
EXPOSE 8000
ENTRYPOINT ["kvpop", "serve"]
CMD ["--help"]
