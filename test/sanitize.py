"""Runs pytest with the CPU kernels and the emulated CUDA under ASan and UBSan.

Usage: python test/sanitize.py [pytest's arguments]. The CPU kernels use the instruction set now in use.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11

from support.native_build import ROOT, SANITIZERS, build_library, driver

sys.path.insert(0, str(ROOT))


def sanitized_package():
    """A folder that holds the package's own Python beside a sanitized extension."""
    from points_kernels import _C

    built = _C.build_info()
    python = [f"-isystem{pybind11.get_include()}", f"-isystem{sysconfig.get_path('include')}"]
    sources = driver.cpu_kernel_files(built["cpu_isa"]) + driver.files("cpu/*/*.cpp")
    units = dict.fromkeys(sources, SANITIZERS)
    units["cpu/runtime/module.cpp"] = ["-O0", *python]  # it has no kernel, and pybind11 is slow to optimise
    units[driver.architectures_source("build/sanitized", built["cuda_architectures"])] = []
    library = build_library("sanitized-extension", units, SANITIZERS)
    package = library.with_name("points_kernels")
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(ROOT / "points_kernels", package, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(library, package / "_C.so")
    return package.parent


def main():
    from emulator._build import build

    build(sanitized=True)
    folder = sanitized_package()
    # Python itself is not sanitized, so the runtime must be loaded first, and then C++'s for its exceptions.
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        "SANITIZED": "1",
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    }
    # A sanitizer's report ends the process, so pytest must not be holding on to its output.
    command = [
        Path(sys.executable).with_name("pytest"),
        "--capture=sys",
        "-o",
        f"pythonpath={folder} test",
        *sys.argv[1:],
    ]
    sys.exit(subprocess.run(command, cwd=ROOT, env=os.environ | environment).returncode)


if __name__ == "__main__":
    main()
