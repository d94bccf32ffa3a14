PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo setup test test-all

demo: .venv/core-installed
	$(BIN)/python examples/01_fp8_linear.py

setup: .venv/test-installed

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-all:
	TERRAZZO_TEST_SLOW=1 $(MAKE) test

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# The tests are known to pass with this torch. Users may have any that the [models] extra allows.
.venv/test-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[cuda,gpu,models,plot,test]"
	touch $@
