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
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: pipx run pre-commit run --all-files --show-diff-on-failure
      - uses: mamba-org/setup-micromamba@v3
        with:
          environment-name: lint
          create-args: actionlint
      - run: micromamba run --name lint actionlint

  # Lint, the manual's site, `make test`, the sanitizers, and the build with nvcc.
  ci:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    steps:
      - run: apt-get update && apt-get install -y git python3-dev python3-venv
      - uses: actions/checkout@v7
      - run: git config --global safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run

  full:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    steps:
      - run: apt-get update && apt-get install -y git python3-dev python3-venv
      - uses: actions/checkout@v7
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
      - uses: actions/checkout@v7
      - name: Build for every default architecture
        run: FORCE_CUDA=1 pip wheel --no-deps --wheel-dir dist .

  # clang builds the CPU kernels. The emulator needs g++ all the same.
  clang:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: env -u CI CC=clang CXX=clang++ make test test-full

  # One CPU-only wheel for each Python, under each torch.
  matrix:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
        torch: [2.10.0, 2.13.0, 2.16.0]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: env -u CI make matrix TORCH_VERSIONS=${{ matrix.torch }}
        env:
          PYTEST_ADDOPTS: -m 'not slow'

  # The cross-built wheel, under wine. release.yml tests it on Windows itself.
  wine:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
      - run: sudo apt-get update && sudo apt-get install -y --no-install-recommends wine wine64
      - run: env -u CI make test-windows

  macos:
    runs-on: macos-15
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: pip install -r requirements-test.txt .
      - run: env -u CI python test/installed.py
