# Each target makes the virtual environment that it needs. To use your own: make test PYTHON=python
comma := ,
SYSTEM_PYTHON ?= python3
VENV ?= .venv
FRAMEWORKS_VENV ?= .venv-frameworks
# The CUDA proofs need no GPU, but their packages exist only for Linux.
TEST_EXTRAS ?= dev$(if $(filter Linux,$(shell uname)),$(comma)cuda-test)
PYTHON ?= $(VENV)/bin/python
SERVER_TESTS := tests/stores tests/cluster
SLOW_TESTS := $(SERVER_TESTS) tests/frameworks
PYTEST_IN_PARALLEL = $(PYTHON) -m pytest --numprocesses auto --maxprocesses 4 $(addprefix --ignore ,$(SLOW_TESTS))

# Many tests start Python, which would compile every module each time.
unexport PYTHONDONTWRITEBYTECODE

# What a target must install first: nothing, if PYTHON was given.
installed = $(if $(filter $(VENV)/bin/python,$(PYTHON)),$(VENV)/.$(1))

.PHONY: bench test quick-tests test-all lint format clean

bench: $(call installed,product)
	$(PYTHON) -m gpudata_cli bench $(ARGS)

# The tests of object stores skip without SeaweedFS: put `weed` on PATH, or name it in GPUDATA_WEED.
test: $(call installed,tests)
	$(MAKE) --no-print-directory --jobs 2 lint quick-tests

quick-tests:
	$(PYTEST_IN_PARALLEL) --dist loadfile -m "not slow" $(ARGS)

# Also the fuzzers and all CUDA proofs; a real S3 server and Dask cluster; and training steps with frameworks
# that take several gigabytes to install.
test-all: test $(FRAMEWORKS_VENV)/.frameworks
	$(PYTEST_IN_PARALLEL) -m slow
	$(PYTHON) -m pytest $(SERVER_TESTS)
	$(FRAMEWORKS_VENV)/bin/python -m pytest tests/frameworks

lint: $(call installed,tests)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as run; run()"

format: $(call installed,tests)
	$(PYTHON) -m ruff format .
	$(PYTHON) -m ruff check --fix .

clean:
	rm -rf $(VENV) $(FRAMEWORKS_VENV)

$(VENV)/bin/python $(FRAMEWORKS_VENV)/bin/python:
	$(SYSTEM_PYTHON) -m venv $(@:/bin/python=)

$(VENV)/.product: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.tests: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable '.[$(TEST_EXTRAS)]'
	@touch $@

$(FRAMEWORKS_VENV)/.frameworks: pyproject.toml | $(FRAMEWORKS_VENV)/bin/python
	$(FRAMEWORKS_VENV)/bin/python -m pip install --quiet --editable '.[frameworks]'
	@touch $@

-include benchmarks.mk gpu.mk
