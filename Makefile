# Each target but gpu-report first creates .venv and brings the build up to date.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
NATIVE_SOURCES = $(shell git ls-files '*.h' '*.cpp' '*.cuh' '*.cu')

# The oldest GPU and a recent one compile every path. An install builds for the GPUs present.
export TORCH_CUDA_ARCH_LIST ?= 7.5;9.0+PTX

# Python compiles the few modules that are used, once. pip would compile them all, on one core.
unexport PYTHONDONTWRITEBYTECODE

# Two test processes share the cores, so an idle thread must sleep rather than spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q
NARROW_TESTS := test-baseline test-avx2

.PHONY: build emulator demo test $(NARROW_TESTS) test-full test-slow sanitize lint format interop wheel matrix benchmark gpu-report clean

build: $(INSTALLED)
	$(BIN)/python setup.py --quiet build_ext --inplace

# The tests would build it themselves, but with a core left idle.
emulator: $(INSTALLED)
	PYTHONPATH=test $(BIN)/python test/emulator/_build.py

demo: build
	$(BIN)/python -m points_kernels demo $(SCAN)

test:
	$(MAKE) --jobs=3 --no-print-directory emulator $(NARROW_TESTS)
	$(PYTEST) -n 2 --dist worksteal -m 'not full and not slow'

$(NARROW_TESTS): test-%: build
	POINTS_KERNELS_CPU_ISA=$* $(PYTEST) -m 'cpu_kernels and not full'

test-full: build emulator
	$(PYTEST) -n 2 --dist worksteal -m full

test-slow: build
	$(BIN)/pytest -q -m slow

# TESTS narrows the run, as in TESTS=test/ops/test_search.py.
TESTS ?= test/ops test/sparse test/cuda/test_every_kernel.py test/cuda/test_point_ops.py test/cuda/test_convolution.py
sanitize: build
	OMP_WAIT_POLICY=passive $(BIN)/python test/sanitize.py -q -n 2 $(TESTS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(INSTALLED)
	$(BIN)/ruff check --fix
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

interop: build
	PYTHON=$(PYTHON) interop/run

wheel: build
	rm -rf dist
	$(BIN)/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist .

TORCH_VERSIONS ?= 2.10.0 2.13.0 2.14.1
matrix: wheel
	PYTHON=$(PYTHON) test/matrix dist/*.whl $(TORCH_VERSIONS)

benchmark: build
	$(BIN)/pip install --quiet --no-deps -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks $(ARGS)

# With PYTHON as it is: this target makes no .venv, and downloads nothing.
OUT ?= build/report
gpu-report:
	$(PYTHON) test/gpu-report $(OUT) $(ARGS)

clean:
	rm -rf build points_kernels/*.so points_kernels/lib/*.so

$(INSTALLED): requirements-dev.txt requirements-test.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt
	touch $@
