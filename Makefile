# Each target sets up what it needs in .venv, from nothing but Python 3.11 or later.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo quick test lint docs fuzz tutorials bench gpu-check mock-check arm-check

demo: $(VENV)/.base
	$(BIN)/tune run matmul --seconds 20 --db $(VENV)/demo.db
	$(BIN)/tune show matmul --db $(VENV)/demo.db

# Tests start hundreds of interpreters, which would each compile the source if none may cache it.
test: $(VENV)/.test
	$(BIN)/python -m compileall -q te schedules targets tuner
	$(BIN)/python -m pytest -n auto --maxprocesses 4 $(ARGS)

QUICK := tests/schedules --ignore tests/schedules/test_scale.py \
  $(wildcard tests/te/test_*.py) tests/te/ops/test_arithmetic.py tests/te/ops/test_movement.py \
  $(patsubst %,tests/targets/test_%.py,device kernel operations rounding) \
  $(patsubst %,tests/tuner/test_%.py,formats sketches stored templates verifier) \
  tests/tuner/network/graph tests/tuner/network/test_planning.py \
  tests/fuzz/test_planted_bugs.py tests/test_docs.py tests/test_imports.py

quick:
	$(MAKE) test ARGS="$(QUICK) $(ARGS)"

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/mkdocs build

fuzz: $(VENV)/.test
	TUNE_CACHE=off $(BIN)/python -m tests.fuzz $(ARGS)

# ARGS=--inplace saves their outputs. With -j2 they end sooner, but the times in them mean less.
NOTEBOOKS := $(basename $(wildcard tutorials/*.ipynb))
.PHONY: $(NOTEBOOKS)
tutorials: $(NOTEBOOKS)

$(NOTEBOOKS): $(VENV)/.tutorials
	TUNE_CACHE=off PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter-execute --timeout=180 $(ARGS) $@.ipynb

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# pycuda is compiled when it is installed, so it is asked for only where there is a card.
gpu-check: $(VENV)/.test $(if $(shell nvidia-smi -L 2>/dev/null),$(VENV)/.card)
	TUNE_CACHE=off $(BIN)/python -m benchmarks.gpu $(ARGS)

# Needs pycuda, or micromamba to get it.
mock-check: $(VENV)/.test
	$(BIN)/python -m tests.mock_gpu -m pytest tests/mock_gpu $(ARGS)

# Needs qemu-user, gcc-aarch64-linux-gnu and micromamba. ARGS replaces its choice of tests.
arm-check: | $(BIN)/python
	$(BIN)/python scripts/arm_check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

# A new Python lacks wheels of some packages for a while. Each one that has a wheel is then installed
# by itself, and the tests that need the others skip.
EXTRAS := import tomllib; extras = tomllib.load(open("pyproject.toml", "rb"))["project"]\
["optional-dependencies"]; print(*extras["test"], *extras["cuda"])
WHEELS := $(BIN)/python -m pip install --quiet --only-binary :all:

$(VENV)/.test: $(VENV)/.base
	$(WHEELS) $$($(BIN)/python -c '$(EXTRAS)') 2>/dev/null || { \
	  $(WHEELS) pytest pytest-xdist && for package in $$($(BIN)/python -c '$(EXTRAS)'); do \
	    $(WHEELS) "$$package" || echo "Without $$package, the tests that need it will skip."; \
	  done; }
	@touch $@

$(VENV)/.lint $(VENV)/.docs $(VENV)/.tutorials $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*,cuda]"
	$(if $(filter bench,$*),$(BIN)/python -m pip uninstall --quiet --yes openvino-telemetry)
	@touch $@

$(VENV)/.card: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[cuda,pycuda]" torch
	@touch $@
