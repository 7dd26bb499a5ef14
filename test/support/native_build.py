"""Builds the tests' own shared libraries with g++, through the extension's driver and with its flags."""

import sys
from pathlib import Path

import pytest
import torch

# The checkout itself stays off the path, so that the tests can import a wheel or a sanitized package.
sys.path.append(str(Path(__file__).resolve().parents[2] / "tools"))

import build_driver as driver

ROOT = driver.ROOT
TORCH = Path(torch.__file__).parent

COMPILER = ["g++", *driver.CXX_FLAGS, *driver.PREPROCESSOR_FLAGS, "-fPIC", f"-isystem{TORCH / 'include'}"]
SANITIZERS = ["-O1", "-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def build_library(name, units, link_flags):
    """Links the sources in `units`, in that order. Each has further flags, which override the extension's."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    folder = f"build/{name}-torch-{torch.__version__}"
    steps = [
        driver.compile_step([*COMPILER, *flags], source, f"{folder}/{source}.o")
        for source, flags in units.items()
    ]
    objects, library = [step.output for step in steps], f"{folder}/library.so"
    link = ["g++", "-shared", *objects, "-o", library, f"-L{TORCH / 'lib'}", "-ltorch_cpu", *link_flags]
    driver.build(folder, [*steps, driver.Step(library, objects, link)], quiet=True)
    return ROOT / library
