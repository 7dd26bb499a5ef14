# Each target first creates .venv and brings the build up to date.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
NATIVE_SOURCES = $(shell git ls-files '*.h' '*.cpp' '*.cuh' '*.cu')

# The oldest GPU and a recent one compile every path. An install builds for all.
export TORCH_CUDA_ARCH_LIST ?= 7.5;9.0+PTX

# Two test processes share the cores, so an idle thread must sleep rather than spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2

.PHONY: build demo test lint format interop benchmark clean

build: $(INSTALLED)
	$(BIN)/python setup.py --quiet build_ext --inplace

demo: build
	$(BIN)/python -m points_kernels demo $(SCAN)

test: build
	POINTS_KERNELS_CPU_ISA=baseline $(PYTEST) -m cpu_kernels
	POINTS_KERNELS_CPU_ISA=avx2 $(PYTEST) -m cpu_kernels
	$(PYTEST)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(INSTALLED)
	$(BIN)/ruff check --fix
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

interop: build
	PYTHON=$(PYTHON) interop/run

benchmark: build
	$(BIN)/pip install --quiet --no-deps -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf build points_kernels/*.so

$(INSTALLED): requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@
