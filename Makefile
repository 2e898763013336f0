PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint requirements/constraints.txt

.PHONY: quickstart test lint

.venv/.installed: pyproject.toml $(wildcard requirements/*.txt)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable '.[dev]'
	touch $@

quickstart: .venv/.installed
	$(BIN)/rlft rlhf examples/quickstart.yaml

test: .venv/.installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m 'not vllm'

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
