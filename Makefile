PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test lint demo bench
test: lint
	$(BIN)/pytest -q -n 2

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(VENV)/.installed
	$(BIN)/python examples/contractive_autoencoder.py

bench: $(VENV)/.installed
	$(BIN)/pip install -q -e ".[dev,bench]"
	$(BIN)/python -m benchmarks $(NAMES)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile -e ".[dev]"
	touch $@
