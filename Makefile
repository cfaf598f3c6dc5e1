PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart test lint

quickstart: .venv/.installed
	$(BIN)/kvpop fit --config quickstart
	$(BIN)/kvpop export runs/quickstart/last.ckpt runs/quickstart/scorers
	$(BIN)/kvpop eval --policy runs/quickstart/scorers --data builtin:held-out --length 512 --limit 12
	$(BIN)/kvpop generate --policy runs/quickstart/scorers --max_new_tokens 200 \
		--prompt "Explain what a Python generator is, with an example."

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
