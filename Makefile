PYTHON ?= python3
VENV ?= .venv
GPU ?= cuda
BIN := $(VENV)/bin
# Every core has a process of tests, so a library's idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 \
	$(BIN)/python -m pytest -n auto --dist worksteal -rfEs
# The tests start hundreds of processes, and each would otherwise compile the package's source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-thorough test-simulator test-gpu lint fuzz fuzz-python replay bench bench-gpu clean

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.installed-test
	$(PYTEST) -m "not thorough"
	SHARK_TK_TEST_GPU=simulated-cuda $(PYTEST) -m "not thorough" tests/simulator
	$(BIN)/lit -v tests/lit

test-thorough: $(VENV)/.installed-test $(VENV)/.installed-aarch64
	$(PYTEST) -m thorough

# tests/simulator has the library's backward, so its other tests are left to Vulkan.
# `make test` has run its quick tests on CUDA.
test-simulator: $(VENV)/.installed-test $(VENV)/.installed-triton
	SHARK_TK_TEST_GPU=simulated-cuda $(PYTEST) -m "gpu and (thorough or not simulator)" \
		--ignore tests/kernels/test_backward.py
	SHARK_TK_TEST_GPU=simulated-hip $(PYTEST) tests/simulator

test-gpu: $(VENV)/.installed-test
	SHARK_TK_TEST_GPU=$(GPU) $(PYTEST) --verbose -m gpu

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: $(VENV)/.installed-test
	$(BIN)/python -m tests.fuzz $(FUZZ)

fuzz-python: $(VENV)/.installed-test
	$(BIN)/python -m tests.lang.random_python $(FUZZ)

replay: $(VENV)/.installed-test
	$(BIN)/python -m tests.replay $(REPLAY)

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(BENCH)

bench-gpu: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks.gpu

clean:
	rm -rf $(VENV) build dist

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# IREE's runtime for 64-bit Arm, which the tests run under QEMU.
$(VENV)/.installed-aarch64: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --upgrade --target $(VENV)/aarch64 --no-deps \
		--platform manylinux_2_28_aarch64 --only-binary :all: 'iree-base-runtime==3.14.*'
	touch $@

# Triton, which the simulator is checked against. It is kept apart, since PyTorch would import it.
$(VENV)/.installed-triton: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --upgrade --target $(VENV)/triton --no-deps 'triton==3.9.*'
	touch $@

# mypy checks the PyTorch interop against PyTorch's own types.
$(VENV)/.installed-lint: $(VENV)/.installed-test

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
