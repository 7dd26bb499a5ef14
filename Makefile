# Each target but gpu-report first creates .venv and brings the build up to date.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
NATIVE_SOURCES = $(shell git ls-files '*.h' '*.cpp' '*.cuh' '*.cu')

# Python compiles the few modules that are used, once. pip would compile them all, on one core.
unexport PYTHONDONTWRITEBYTECODE

# Make asks when it comes to build, and .venv exists by then.
HAS_GPU = $(shell $(BIN)/python -c 'import torch; print("yes" if torch.cuda.is_available() else "")')
# An empty list means the GPUs present. With none, the oldest GPU and a recent one compile every path.
FOR_GPUS = TORCH_CUDA_ARCH_LIST='$(or $(TORCH_CUDA_ARCH_LIST),$(if $(HAS_GPU),,7.5;9.0+PTX))'
# The tests need every instruction set.
ISA = all
FOR_CPUS = POINTS_KERNELS_BUILD_ISA=$(ISA)
BUILD = $(FOR_CPUS) $(BIN)/python setup.py --quiet build_ext --inplace

# Two test processes share the cores, so an idle thread must sleep rather than spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q
IN_PARALLEL := -n 2 --dist worksteal

# `test` repeats only these on the narrower instruction sets. The others reach the kernels through them.
KERNEL_TESTS := test/ops test/sparse test/boxes test/nn test/topology test/test_direct_calls.py test/test_runtime.py
NARROW_TESTS := test-baseline test-avx2
NARROW_FULL_TESTS := test-full-baseline test-full-avx2

.PHONY: build build-cuda emulator demo test test-full test-cuda-build test-slow $(NARROW_TESTS) $(NARROW_FULL_TESTS)
.PHONY: sanitize lint format api docs interop matrix benchmark gpu-report clean
.PHONY: wheel wheel-windows wheel-macos test-windows

# nvcc takes minutes, so this runs it only for a GPU that is present, or under FORCE_CUDA=1.
build: $(INSTALLED)
	$(if $(or $(filter-out 0,$(FORCE_CUDA)),$(HAS_GPU)),$(FOR_GPUS),FORCE_ONLY_CPU=1) $(BUILD)

# This runs nvcc whenever there is one. The two builds share their objects, so a change between them only links.
build-cuda: $(INSTALLED)
	$(FOR_GPUS) $(BUILD)

# The tests would build it themselves, but with a core left idle.
emulator: $(INSTALLED)
	PYTHONPATH=test $(BIN)/python test/emulator/_build.py

# This machine's instruction set is enough here, and is built sooner.
demo: ISA =
demo: build
	$(BIN)/python -m points_kernels demo $(SCAN)

test:
	$(MAKE) --jobs=3 --no-print-directory emulator $(NARROW_TESTS)
	$(PYTEST) $(IN_PARALLEL) -m 'not full and not slow'

$(NARROW_TESTS): test-%: build
	POINTS_KERNELS_CPU_ISA=$* $(PYTEST) -m 'cpu_kernels and not full' $(KERNEL_TESTS)

# What `test` leaves out, but for the slow tests.
test-full:
	$(MAKE) --jobs=3 --no-print-directory emulator $(NARROW_FULL_TESTS)
	$(PYTEST) $(IN_PARALLEL) -m 'full and not slow'

$(NARROW_FULL_TESTS): test-full-%: build-cuda
	POINTS_KERNELS_CPU_ISA=$* $(PYTEST) -m 'cpu_kernels and full' $(KERNEL_TESTS)
	POINTS_KERNELS_CPU_ISA=$* $(PYTEST) -m cpu_kernels $(KERNEL_TESTS:%=--ignore=%)

# The tests that need nvcc, or that read the library which it has built.
test-cuda-build: build-cuda emulator
	$(PYTEST) $(IN_PARALLEL) test/cuda/test_build.py test/emulator/test_fragments.py test/examples/test_cpp.py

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

api: build
	PYTHONPATH=. $(BIN)/python tools/api_reference.py

docs: $(INSTALLED)
	$(BIN)/mkdocs build

interop: build
	PYTHON=$(PYTHON) interop/run

# These fetch their compilers into TOOLCHAINS; see tools/toolchains.sh.
wheel: $(INSTALLED)
	tools/build_wheel linux

wheel-windows wheel-macos: wheel-%: $(INSTALLED)
	tools/build_wheel $*

test-windows: wheel-windows build
	test/windows $(ARGS)

# WHEEL names a wheel to test. Without it, this machine's compiler makes one from the objects of `build`.
TORCH_VERSIONS ?= 2.10.0 2.13.0 2.16.0
matrix: $(if $(WHEEL),$(INSTALLED),build)
ifndef WHEEL
	rm -rf build/matrix/dist build/lib.linux*
	$(FOR_GPUS) $(FOR_CPUS) $(BIN)/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir build/matrix/dist .
endif
	PYTHON=$(PYTHON) test/matrix $(or $(WHEEL),build/matrix/dist/*.whl) $(TORCH_VERSIONS)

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
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "error: set PYTHON to a Python of 3.11 or later")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt
	touch $@
