PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: test lint browser demo bench
test: lint browser
	$(BIN)/pytest -q -n 2

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The HTML pictures are tested in headless Chromium.
browser:
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null \
		|| command -v google-chrome >/dev/null \
		|| { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq --no-install-recommends chromium >/dev/null; }

demo: $(VENV)/.installed
	$(BIN)/python examples/contractive_autoencoder.py

bench: $(VENV)/.installed
	$(BIN)/pip install -q -e ".[dev,bench]"
	$(BIN)/python -m benchmarks $(NAMES)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile -e ".[dev]"
	touch $@
