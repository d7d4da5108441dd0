PYTHON ?= python3
# The torch that development and CI run on. Users get whichever the package's own requirement picks.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# Local wheels may hold a build of torch for CPUs only, which a machine with a GPU must not get.
LINKS := $(if $(shell command -v nvidia-smi),,$(addprefix --find-links ,$(PIP_FIND_LINKS)))
INSTALL := UV_COMPILE_BYTECODE_TIMEOUT=0 $(BIN)/uv pip install --quiet --compile-bytecode --python .venv $(LINKS) $(TORCH) -e .
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT = { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq $(1); }

.PHONY: demo test test-all lint bench

demo: .venv/core
	$(BIN)/turngym train examples/guess_number.toml $(ARGS)

test: .venv/dev
	$(BIN)/pytest -m "not slow" $(ARGS)

test-all: .venv/services
	$(BIN)/pytest $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

bench: .venv/dev
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/core: pyproject.toml | $(BIN)/uv
	$(INSTALL)
	touch $@

.venv/dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) --group dev
	touch $@

# The slow tests start and stop these themselves. vLLM gets the venv that the benchmarks use.
.venv/services: .venv/dev
	$(INSTALL) --group services
	$(BIN)/python -c "from benchmarks.processes import vllm_python; vllm_python('cpu')"
	{ command -v initdb || ls /usr/lib/postgresql/*/bin/initdb; } >/dev/null 2>&1 || $(call APT,postgresql)
	command -v bwrap >/dev/null || $(call APT,bubblewrap)
	touch $@
