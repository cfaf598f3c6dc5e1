# From the repository's root: docker build -f docker/serve.Dockerfile -t kvpop:serve .
# The tag must be the release that kvpop's vllm extra names.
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
