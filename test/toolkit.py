"""Finds NVIDIA's tools. A test that lacks one is skipped on a user's machine, and fails in CI."""

import os
import shutil
from importlib import metadata
from pathlib import Path

import pytest


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found


def packaged_file(package, ending):
    """The file of an installed package whose path has this ending, or None."""
    try:
        files = metadata.files(package) or []
    except metadata.PackageNotFoundError:
        return None
    return next((Path(file.locate()) for file in files if str(file).endswith(ending)), None)


def program(name):
    found = packaged_file(f"nvidia-cuda-{name}", f"bin/{name}") or shutil.which(name)
    return Path(require(found or shutil.which(f"/usr/local/cuda/bin/{name}"), name))
