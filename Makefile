# Each target sets up what it needs in .venv, with only Python 3.15 and pip.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/has-core
	$(BIN)/moreau-compile run specs/digits.yaml

test: $(VENV)/has-tools
	$(BIN)/python -m pytest -n auto --maxprocesses 4

lint: $(VENV)/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-core
	$(BIN)/python -m benchmarks

# `uv run` makes an environment without pip, so this looks for pip and not for the folder.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/has-tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@
