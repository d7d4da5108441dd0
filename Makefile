PYTHON ?= python3
# The torch that development and CI run on. Users get whichever the package's own requirement picks.
TORCH ?= torch==2.13.0
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python .venv $(addprefix --find-links ,$(PIP_FIND_LINKS)) $(TORCH) -e .

.PHONY: demo test test-all lint bench

demo: .venv/core
	$(BIN)/turngym train examples/guess_number.toml $(ARGS)

test: .venv/dev
	$(BIN)/pytest -m "not slow" $(ARGS)

test-all: .venv/dev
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
