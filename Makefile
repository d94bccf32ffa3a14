PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv-lowest
EXTRAS := cuda,gpu,models,plot,serve,test
PYTEST_FLAGS ?= --numprocesses 2 --dist worksteal

.PHONY: demo docs setup test test-all test-lowest gpu-check

demo: .venv/core-installed
	$(BIN)/python examples/09_fp8_linear.py

setup: .venv/test-installed

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m terrazzo.host.build
	$(BIN)/pytest $(PYTEST_FLAGS)

test-all:
	TERRAZZO_TEST_SLOW=1 $(MAKE) test

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest $(PYTEST_FLAGS)

docs: .venv/docs-installed
	$(BIN)/mkdocs build --strict

gpu-check:
	PYTHONPATH=src $(PYTHON) tests/gpu_check.py $(GPU_CHECK_FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/docs-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[docs]"
	touch $@

# The tests are known to pass with this torch. Users may have any that the [models] extra allows.
.venv/test-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

# Our bounds override those of other packages, or torch's pin of Triton would lift torch far above its own.
$(LOWEST)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(LOWEST)/bin/python .ci/requirements.py > $(LOWEST)/overrides.txt
	$(LOWEST)/bin/uv pip install --python $(LOWEST) --resolution lowest-direct \
		--overrides $(LOWEST)/overrides.txt --editable ".[$(EXTRAS)]"
	touch $@
