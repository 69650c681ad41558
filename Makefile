PYTHON ?= python3
PYTHON312 ?= env PYENV_VERSION=3.12 python3.12
VENV ?= .venv
BIN := $(VENV)/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
SELECT ?= not slow
BACKEND_TESTS := $(patsubst %,tests/test_%.py,graph jax_catalogue second_catalogue staged_catalogues saved)

# Installs skip byte-compiling. Without a cache, each subprocess of the tests compiles the frameworks anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-all suite lint browser newest versions installs gpu demo bench docs
test:
	$(MAKE) -j 2 --output-sync newest lint browser docs suite

# With Diffrax and pretrained networks, which are downloaded.
test-all:
	$(MAKE) test SELECT=""

suite: browser $(VENV)/.installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m "$(SELECT)" $(OPTIONS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The HTML pictures are tested in headless Chromium.
browser:
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null \
		|| command -v google-chrome >/dev/null \
		|| { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq --no-install-recommends chromium >/dev/null; }

newest:
	BACKEND_TESTS="$(BACKEND_TESTS)" tests/alone/run wheel jax $(PYTHON312)

installs: newest
	tests/alone/run git jax $(PYTHON)
	tests/alone/run wheel torch $(PYTHON)
	tests/alone/run git torch $(PYTHON)

# Python 3.11 resolves to JAX 0.10, and 3.12 to the newest, with which flax.nnx may not import.
versions: suite
	$(MAKE) suite PYTHON="$(PYTHON312)" VENV=.venv-3.12 OPTIONS='-k "not nnx"'

gpu: $(VENV)/.installed
	$(BIN)/pip install -q -e ".[dev,bench]" "jax[cuda13]"
	$(BIN)/python -c "import jax, torch; assert torch.cuda.is_available() and jax.devices('gpu')"
	$(MAKE) suite SELECT=""
	DERIVANT_BENCH_DEVICE=cuda XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m benchmarks --keep-page $(NAMES)

demo: $(VENV)/.installed
	$(BIN)/python examples/contractive_autoencoder.py

bench: $(VENV)/.installed
	$(BIN)/pip install -q -e ".[dev,bench]"
	$(BIN)/python -m benchmarks $(NAMES)

docs: $(VENV)/.installed
	$(BIN)/mkdocs build --strict --quiet

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile -e ".[dev]"
	touch $@
