name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  pre-commit:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pipx run pre-commit run --all-files --show-diff-on-failure

  # Lint, the manual's site, `make test`, the sanitizers, and the build with nvcc.
  ci:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    steps:
      - run: apt-get update && apt-get install -y git python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: git config --global safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run

  full:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    steps:
      - run: apt-get update && apt-get install -y git python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: FORCE_CUDA=1 make test-full

  cuda-compile:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:${{ matrix.cuda }}-devel-ubuntu24.04
    strategy:
      fail-fast: false
      matrix:
        cuda: [12.8.1, 13.0.0]
    steps:
      - run: apt-get update && apt-get install -y python3-dev python3-pip
      - uses: actions/checkout@v4
      - name: Build for every default architecture
        run: FORCE_CUDA=1 pip wheel --no-deps --wheel-dir dist .

  # clang builds the CPU kernels. The emulator needs g++ all the same.
  clang:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: env -u CI CC=clang CXX=clang++ make test test-full

  # One CPU-only wheel for each Python, under each torch.
  matrix:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
        torch: [2.10.0, 2.13.0, 2.16.0]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: env -u CI make matrix TORCH_VERSIONS=${{ matrix.torch }}
        env:
          PYTEST_ADDOPTS: -m 'not slow'
