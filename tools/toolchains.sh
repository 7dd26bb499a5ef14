# shellcheck shell=bash
# Fetches, once, what the wheels are built and tested with. tools/build_wheel and test/windows source it.
# TOOLCHAINS names the folder for it all, which any number of checkouts can share.
TOOLCHAINS=$(realpath -m "${TOOLCHAINS:-${XDG_CACHE_HOME:-$HOME/.cache}/points-kernels}")
PYTHON_VERSION=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_python_version())')
TORCH=$(grep '^torch==' requirements-dev.txt)

# need PROGRAM COMMAND: stops unless the program is there, and names the command that installs it.
need() {
  command -v "$1" >/dev/null || { echo "error: this needs $1. Install it with: $2" >&2 && exit 1; }
}

# provide FOLDER COMMAND...: runs the command, unless that very command has already filled the folder.
provide() {
  local folder=$1
  shift
  if [[ ! -f $folder/.provided || $(<"$folder/.provided") != "$*" ]]; then
    echo "Fetching $folder" >&2
    rm -rf "$folder"
    "$@"
    echo "$*" >"$folder/.provided"
  fi
}

from_conda_forge() {
  need micromamba 'curl -L https://micro.mamba.pm/install.sh | bash'
  micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
}

from_pip() {
  .venv/bin/pip install --quiet --no-compile --target "$@"
}

# provide_with SOURCE NAME PACKAGE...: fills $TOOLCHAINS/NAME through one of the two functions above.
provide_with() {
  provide "$TOOLCHAINS/$2" "$1" "$TOOLCHAINS/$2" "${@:3}"
}

# Unlike pip, uv can work out what a package needs on another system.
uv_install() {
  provide_with from_pip uv uv==0.14.0
  "$TOOLCHAINS/uv/bin/uv" pip install --quiet --python .venv/bin/python --only-binary :all: "$@"
}

# Each of these provides another system's Python, with torch, and puts its folder in PREFIX.
windows_python() {
  PREFIX=$TOOLCHAINS/windows-$PYTHON_VERSION
  provide_with from_conda_forge "${PREFIX##*/}" --platform win-64 "python=$PYTHON_VERSION"
  install_for_windows "$TORCH"
}

macos_python() {
  PREFIX=$TOOLCHAINS/macos-$PYTHON_VERSION
  CONDA_OVERRIDE_OSX=14.0 provide_with from_conda_forge "${PREFIX##*/}" --platform osx-arm64 "python=$PYTHON_VERSION"
  MACOSX_DEPLOYMENT_TARGET=14.0 uv_install --python-platform aarch64-apple-darwin \
    --target "$PREFIX/lib/python$PYTHON_VERSION/site-packages" --no-deps "$TORCH"
}

install_for_windows() {
  uv_install --python-platform x86_64-pc-windows-msvc --target "$PREFIX/Lib/site-packages" "$@"
}
