PYTHON ?= python3
PYTHON312 ?= env PYENV_VERSION=3.12 python3.12
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

# Two environments hold the two ends of the ranges that pyproject.toml declares. The newest JAX
# needs Python 3.12, and flax.nnx does not import with it.
OLDEST := .venv/bin
NEWEST := .venv-newest/bin
LOWER_BOUNDS := $(subst >=,==,$(shell grep -oE '(jax|torch)>=[0-9.]+' pyproject.toml))
PYTEST := pytest -q -n 2 --dist worksteal
VERSIONS := python -c "import jax, torch; print('JAX', jax.__version__, 'PyTorch', torch.__version__)"
JAX_BACKEND := backends/test_recording backends/test_selftest operators/test_jax_catalogue \
	operators/test_second_catalogue staging/test_staged_catalogues explain/test_saved \
	ragged/test_compile_cache

# Installs skip byte-compiling. Without a cache, each subprocess of the tests compiles the frameworks anew.
unexport PYTHONDONTWRITEBYTECODE

# An install mostly waits for its downloads, so tests run beside it.
TOGETHER := $(MAKE) --no-print-directory --output-sync=target -j 3

.PHONY: test downloads models jax-alone torch-alone sweep versions installs oldest newest-backends
.PHONY: lint tools gpu demo bench docs
test:
	$(TOGETHER) .venv-newest/.installed lint docs jax-alone oldest
	$(MAKE) --no-print-directory newest-backends

jax-alone:
	tests/alone/run wheel jax $(PYTHON312)

# The tests that fetch pretrained models. The second follows the README in a new environment.
downloads: models torch-alone

models: .venv/.installed
	$(OLDEST)/$(PYTEST) -m downloads

torch-alone:
	tests/alone/run clone torch $(PYTHON)

# Every operation through every feature. `oldest` runs a seeded sample.
sweep: .venv/.installed
	$(OLDEST)/$(PYTEST) tests/sweep --whole-sweep

oldest: tools .venv/.installed
	@$(OLDEST)/$(VERSIONS)
	$(OLDEST)/$(PYTEST) -m "not downloads"
	$(OLDEST)/$(PYTEST) tests/sweep
	$(OLDEST)/$(PYTEST) tests/accelerator

# A test's id names its framework, if it uses only one.
newest-backends: tools .venv-newest/.installed
	@$(NEWEST)/$(VERSIONS)
	$(NEWEST)/$(PYTEST) -m "not downloads" -k "not jax"
	$(NEWEST)/$(PYTEST) -k "jax and not nnx" $(JAX_BACKEND:%=tests/%.py)
	$(NEWEST)/$(PYTEST) tests/accelerator

versions: oldest .venv-newest/.installed
	@$(NEWEST)/$(VERSIONS)
	$(NEWEST)/$(PYTEST) -k "not nnx"
	$(NEWEST)/$(PYTEST) tests/accelerator

installs:
	for how in clone wheel git; do for framework in jax torch; do \
		tests/alone/run $$how $$framework $(PYTHON) || exit; \
	done; done

lint: .venv/.installed
	$(OLDEST)/ruff check .
	$(OLDEST)/ruff format --check .
	$(OLDEST)/mypy

# The HTML pictures are tested in headless Chromium, and the stand-in accelerator is C++.
APT = { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq --no-install-recommends $(1) >/dev/null; }
tools:
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null \
		|| command -v google-chrome >/dev/null || $(call APT,chromium)
	@command -v c++ >/dev/null || $(call APT,g++)

gpu: tools .venv-newest/.installed
	$(NEWEST)/pip install -q -e ".[dev,bench]" "jax[cuda13]"
	$(NEWEST)/python -c "import jax, torch; assert torch.cuda.is_available() and jax.devices('gpu')"
	$(NEWEST)/$(PYTEST) -k "not nnx"
	DERIVANT_BENCH_DEVICE=cuda XLA_PYTHON_CLIENT_PREALLOCATE=false $(NEWEST)/python -m benchmarks --keep-page $(NAMES)

demo: .venv/.installed
	$(OLDEST)/python examples/contractive_autoencoder.py

bench: .venv/.installed
	$(OLDEST)/pip install -q -e ".[dev,bench]"
	$(OLDEST)/python -m benchmarks $(NAMES)

docs: .venv/.installed
	$(OLDEST)/mkdocs build --strict --quiet

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(OLDEST)/pip install -q --no-compile -e ".[dev]" $(LOWER_BOUNDS)
	touch $@

.venv-newest/.installed: pyproject.toml
	$(PYTHON312) -m venv --clear .venv-newest
	$(NEWEST)/pip install -q --no-compile -e ".[dev]"
	touch $@
