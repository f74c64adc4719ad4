PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Tests start many processes, and each would compile all our modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-oracles test-gpu test-ptx lint

run: $(VENV)/.base
	$(BIN)/roller gemm --m 129 --n 77 --k 352 --type-a fp4 --type-b fp4 --pre-swizzle

test: $(VENV)/.dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal -m "not oracle"

test-oracles: $(VENV)/.oracles
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal -m oracle

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -m gpu

test-ptx: $(VENV)/.dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal -m gpu -p tests.ptx.as_gpu tests/lowering

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs/command.svg: $(VENV)/.base
	$(BIN)/roller draw --pre-swizzle -o $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[cuda,dev,examples,torch]"
	touch $@

$(VENV)/.oracles: $(VENV)/.dev
	$(BIN)/pip install --quiet --editable ".[oracles]"
	touch $@
