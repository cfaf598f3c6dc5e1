PYTHON ?= python3
BIN := .venv/bin
# The tests run offline, so the one real model that they use is fetched first.
MODEL_FILES := HuggingFaceTB/SmolLM2-135M-Instruct model.safetensors \
	config.json generation_config.json tokenizer.json tokenizer_config.json special_tokens_map.json

.PHONY: quickstart model kernels test test-quick test-slow test-vllm test-vllm-short test-vllm-real lint docs

quickstart: .venv/.installed
	$(BIN)/kvpop fit --config quickstart
	$(BIN)/kvpop export runs/quickstart/last.ckpt runs/quickstart/scorers
	$(BIN)/kvpop eval --policy runs/quickstart/scorers --data builtin:held-out --length 512 --limit 12
	$(BIN)/kvpop generate --policy runs/quickstart/scorers --max_new_tokens 200 \
		--prompt "Explain what a Python generator is, with an example."

model: .venv/.installed-dev
	$(BIN)/hf download --quiet $(MODEL_FILES)

# Before the test workers start, or each of them would compile the same kernels.
kernels: .venv/.installed-dev
	$(BIN)/python tests/warm_kernels.py

test-quick: kernels
	$(BIN)/pytest -n 2 --dist worksteal -m quick

test: model kernels
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test-slow: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m slow

# In an environment of its own, since vLLM pins many packages. Its numba is another release, and the two would
# overwrite each other's compiled kernels.
test-vllm test-vllm-short test-vllm-real: export NUMBA_CACHE_DIR := $(CURDIR)/.venv-vllm/numba-cache
test-vllm: SELECTION := -m "not slow"
test-vllm-short: SELECTION := -m vllm_short
test-vllm test-vllm-short: .venv-vllm/.installed
	.venv-vllm/bin/hf download --quiet $(MODEL_FILES)
	.venv-vllm/bin/pytest tests/serving $(SELECTION)

test-vllm-real: .venv-vllm/.installed
	.venv-vllm/bin/hf download --quiet ibm-granite/granite-4.0-350m
	.venv-vllm/bin/hf download --quiet HuggingFaceTB/SmolLM3-3B
	.venv-vllm/bin/pytest tests/serving -m slow

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the reference pages from the code, and builds the manual into site/.
docs: .venv/.installed-dev
	$(BIN)/python docs/reference/generate.py
	$(BIN)/mkdocs build --strict

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

.venv-vllm/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet -c constraints.txt pytest -e .
	.venv-vllm/bin/python -m kvpop.serving.cpu
	touch $@
