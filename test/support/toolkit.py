"""Finds tools and packages. A test that lacks one is skipped on a user's machine, and fails in CI."""

import os
import shutil
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import pytest

import points_kernels

KERNEL_LIBRARY = Path(points_kernels.__file__).with_name("lib") / "libpoints_kernels.so"


def require(found, what):
    if not found:
        if os.environ.get("CI"):
            pytest.fail(f"needs {what}")
        pytest.skip(f"needs {what}", allow_module_level=True)
    return found


def package(name):
    require(find_spec(name.partition(".")[0]), name)
    return import_module(name)


def packaged_file(distribution, ending):
    """The file of an installed package whose path has this ending, or None."""
    try:
        files = metadata.files(distribution) or []
    except metadata.PackageNotFoundError:
        return None
    return next((Path(file.locate()) for file in files if str(file).endswith(ending)), None)


def program(name):
    found = packaged_file(f"nvidia-cuda-{name}", f"bin/{name}") or shutil.which(name)
    return Path(require(found or shutil.which(f"/usr/local/cuda/bin/{name}"), name))
