# Each target sets up what it needs in .venv, from nothing but Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint fuzz tutorials bench gpu-check

demo: .venv/.base
	$(BIN)/tune run matmul --seconds 20 --db .venv/demo.db
	$(BIN)/tune show matmul --db .venv/demo.db

# Tests start hundreds of interpreters, which would each compile the source if none may cache it.
test: .venv/.test
	$(BIN)/python -m compileall -q te schedules targets tuner
	$(BIN)/python -m pytest -n auto --maxprocesses 4 $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: .venv/.test
	$(BIN)/python -m tests.fuzz $(ARGS)

# ARGS=--inplace saves their outputs.
tutorials: .venv/.tutorials
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter-execute --timeout=180 $(ARGS) tutorials/*.ipynb

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# pycuda is compiled when it is installed, so it is asked for only where there is a card.
gpu-check: .venv/.test $(if $(shell nvidia-smi -L 2>/dev/null),.venv/.card)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.test .venv/.lint .venv/.tutorials .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*,cuda]"
	$(if $(filter bench,$*),$(BIN)/python -m pip uninstall --quiet --yes openvino-telemetry)
	@touch $@

.venv/.card: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[cuda,pycuda]" torch
	@touch $@
