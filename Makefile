PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv-lowest
XPU := .xpu-tools
EXTRAS := cuda,gpu,models,plot,serve,test
PYTEST_FLAGS ?= --numprocesses 2 --dist worksteal

.PHONY: demo docs setup test test-all test-lowest test-xpu gpu-check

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

# Fresh and freed memory is poisoned, so that a read of it fails each time. What native code prints is not captured.
test-xpu: setup $(XPU)/installed
	MALLOC_PERTURB_=165 TERRAZZO_XPU_TOOLS=$(XPU) TERRAZZO_TEST_SLOW=1 $(BIN)/pytest -k "intel or xpu" --capture=sys \
		$(PYTEST_FLAGS) tests/lang tests/ops tests/passes tests/targets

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

# Intel's OpenCL and SYCL runtimes for CPUs, from PyPI. Its offline compiler and SPIRV-Tools come from Debian 12,
# with those of their libraries that this machine lacks. They are unpacked here, not installed.
XPU_WHEELS := intel-opencl-rt==2026.2.* intel-cmplr-lib-rt==2026.2.* intel-sycl-rt==2026.2.*
XPU_DEBS := intel-opencl-icd libigc1 libigc-tools spirv-tools
$(XPU)/installed: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --ignore-installed --prefix $(XPU) $(XPU_WHEELS:%='%')
	mkdir -p $(XPU)/debs
	cd $(XPU)/debs && apt-get download $(XPU_DEBS) \
		$$(apt-get install --simulate --no-install-recommends $(XPU_DEBS) | awk '/^Inst/ {print $$2}')
	for each in $(XPU)/debs/*.deb; do dpkg --extract $$each $(XPU)/debian || exit; done
	touch $@
