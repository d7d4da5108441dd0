# Any Python 3 will do here. It only installs uv, which then finds or downloads the one in .python-version.
PYTHON ?= python3
UV := .venv-uv/bin/uv
BIN := .venv/bin
INSTALL := UV_COMPILE_BYTECODE_TIMEOUT=0 $(UV) pip install --quiet --compile-bytecode --python .venv -e .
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

# Run from outside this folder, where pyenv would read .python-version and look for a Python that it may not have.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/pip install --quiet uv

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed .venv

.venv/core: pyproject.toml .venv/pyvenv.cfg
	$(INSTALL)
	touch $@

.venv/dev: pyproject.toml .venv/pyvenv.cfg
	$(INSTALL) --group dev
	touch $@

# The slow tests start and stop these themselves. vLLM and OpenEnv each need a venv of their own.
.venv/services: .venv/dev
	$(INSTALL) --group services
	$(BIN)/python -c "from benchmarks.processes import vllm_python; vllm_python('cpu')"
	$(UV) venv --quiet --clear .venv-openenv
	$(UV) pip install --quiet --python .venv-openenv openenv
	{ command -v initdb || ls /usr/lib/postgresql/*/bin/initdb; } >/dev/null 2>&1 || $(call APT,postgresql)
	command -v bwrap >/dev/null || $(call APT,bubblewrap)
	touch $@
