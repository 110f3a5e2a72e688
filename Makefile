PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-all test-family lint generate docs

# Check, tune, and then a call that is served from the database.
run: $(VENV)/.runs
	$(BIN)/python examples/the_loop.py

# The tests start hundreds of interpreters, which may be forbidden to cache bytecode themselves.
PYTEST = $(BIN)/python -m compileall -q kernels db conformance tuner \
	&& $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

# The quick tier: every op and every command, in a few minutes.
test: $(VENV)/.tests
	$(PYTEST) -m "not slow"

# The long tier: all that `make test` leaves out.
test-all: $(VENV)/.tests
	$(PYTEST) -m slow

# Both tiers for the ops of one folder, as in `make test-family FAMILY=scan`.
test-family: $(VENV)/.tests
	$(PYTEST) --family "$(FAMILY)"

# The package's exports, and the manual's tables.
generate: $(VENV)/.tests
	$(BIN)/python -m tools.generate

# The manual as a site, in site/. A broken link is an error.
docs: $(VENV)/.tests
	$(BIN)/mkdocs build --strict --quiet

lint: $(VENV)/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	find kernels -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h' \
		| xargs $(BIN)/clang-format --dry-run --Werror

# CuPy must match torch's CUDA. A CPU build of torch takes cu12.
CUDA_MAJOR = $$($(BIN)/python -c "import torch; print((torch.version.cuda or '12')[:2])")

$(VENV)/.runs: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0 numpy
	$(BIN)/pip install -q -e ".[cu$(CUDA_MAJOR)]"
	touch $@

# The tests need an NVRTC that CuPy finds, which only a CUDA build of torch brings with it. They
# also compile every variant with the oldest NVRTC that we support, and with the newest.
$(VENV)/.tests: $(VENV)/.runs
	$(BIN)/pip install -q -e ".[dev,postgres]"
	$(BIN)/python -c "import sys, torch; sys.exit(not torch.version.cuda)" \
		|| $(BIN)/pip install -q "cuda-toolkit[nvrtc,cudart]==12.*"
	$(BIN)/pip install -q --no-deps --upgrade --target $(VENV)/nvrtc/oldest \
		"nvidia-cuda-nvrtc-cu12==12.6.*"
	$(BIN)/pip install -q --no-deps --upgrade --target $(VENV)/nvrtc/newest nvidia-cuda-nvrtc
	touch $@
