name: release

# A tag such as v0.3.0 publishes that version. A run started by hand does all but publish.
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - run: pipx run build --sdist
      - name: The tag names the version that was built
        if: github.ref_type == 'tag'
        run: |
          if [[ ! -f dist/points_kernels-${GITHUB_REF_NAME#v}.tar.gz ]]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but __version__ gives $(ls dist)"
            exit 1
          fi
          if grep -n 'PyPI yet' README.md docs/install.md; then
            echo "::error::The manual still says that nothing has been published"
            exit 1
          fi
      - uses: actions/upload-artifact@v7
        with:
          name: dist-source
          path: dist

  # There is no checkout here, so a file that the sdist lacks fails the build.
  wheel:
    needs: sdist
    strategy: &every_wheel
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
        system: [linux-x86_64, linux-aarch64, windows, macos]
        include:
          - system: linux-x86_64
            builder: ubuntu-24.04
            build: make wheel
            tester: ubuntu-24.04
          - system: linux-aarch64
            builder: ubuntu-24.04-arm
            build: make wheel
            tester: ubuntu-24.04-arm
          - system: windows
            builder: ubuntu-24.04
            build: make wheel-windows
            tester: windows-2025
          - system: macos
            builder: macos-15
            build: MACOSX_DEPLOYMENT_TARGET=14.0 _PYTHON_HOST_PLATFORM=macosx-14.0-arm64 pip wheel --no-deps -w dist .
            tester: macos-15
    runs-on: ${{ matrix.builder }}
    steps:
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v3
        if: runner.os == 'Linux'
      - uses: actions/download-artifact@v8
        with:
          name: dist-source
      - run: tar --extract --strip-components 1 --file points_kernels-*.tar.gz
      - run: ${{ matrix.build }}
      - uses: actions/upload-artifact@v7
        with:
          name: dist-${{ matrix.system }}-${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error

  test:
    needs: wheel
    strategy: *every_wheel
    runs-on: ${{ matrix.tester }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v8
        with:
          name: dist-${{ matrix.system }}-${{ matrix.python }}
          path: dist
      - run: pip install -r requirements-test.txt dist/*.whl
      - run: env -u CI python test/installed.py

  # PyPI must list this workflow, with this environment, as the project's trusted publisher.
  publish:
    if: github.event_name == 'push'
    needs: test
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
