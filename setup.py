"""Builds points_kernels._C, the one extension, against torch's stable ABI."""

import os
import platform
import sys
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent
TORCH_2_10 = "0x020a000000000000"
ISAS = ["baseline", "avx2", "avx512"] if platform.machine() in ("x86_64", "AMD64") else ["baseline"]

# Contraction is off because distances must round the same everywhere; kernels ask for FMA by name.
CXX_FLAGS = ["-std=c++20", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
CXX_FLAGS += ["-Wall", "-Wno-psabi"]


def files(pattern: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for path in ROOT.glob(pattern))


def compiled_for(isa: str, source: str) -> str:
    """Writes the two-line file that compiles `source` for one instruction set (see cpu/support/isa.h)."""
    path = Path("build", "isa", f"{Path(source).stem}_{isa}.cpp")
    text = f'#define PK_ISA_{isa.upper()}\n#include "../../{source}"\n'
    if not path.exists() or path.read_text() != text:  # a fresh timestamp would force a rebuild
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return str(path)


def pybind11_includes() -> list[str]:
    """Prefers the pybind11 package, and otherwise relies on the copy among torch's headers."""
    if find_spec("pybind11") is None:
        return []
    import pybind11

    return [pybind11.get_include()]


def extension() -> Extension:
    kernels = [compiled_for(isa, source) for source in files("cpu/*.cpp") for isa in ISAS]
    module = cpp_extension.CppExtension(
        "points_kernels._C",
        sources=files("cpu/support/*.cpp") + kernels,
        depends=files("cpu/*.cpp") + files("cpu/**/*.h") + files("include/**/*.h"),
        include_dirs=[str(ROOT / "include"), *pybind11_includes()],
        define_macros=[("TORCH_TARGET_VERSION", TORCH_2_10)],
        extra_compile_args={"cxx": CXX_FLAGS},
    )
    module.libraries = ["torch_cpu"]  # the stable ABI lives here; the rest would tie us to one release
    return module


# ninja sits beside the interpreter, which is not on the PATH unless the environment is activated.
os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
setup(ext_modules=[extension()], cmdclass={"build_ext": cpp_extension.BuildExtension})
