"""The flags and the ninja driver that setup.py, the sanitized build and the emulator share.

It is in the source distribution, and is not installed.
"""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]

STABLE_ABI = ("TORCH_TARGET_VERSION", "0x020a000000000000")  # torch 2.10
PREPROCESSOR_FLAGS = ["-D" + "=".join(STABLE_ABI), f"-I{ROOT / 'include'}"]

# Contraction is off because distances must round the same everywhere; kernels ask for FMA by name.
CXX_FLAGS = ["-std=c++20", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
CXX_FLAGS += ["-fno-trapping-math", "-Wall", "-Wno-psabi"]
NVCC_FLAGS = ["-std=c++20", "-O3", "--fmad=false", "--expt-relaxed-constexpr", "-Xfatbin=-compress-all"]
NVCC_FLAGS += ["-Werror=cross-execution-space-call", "-Xcompiler=-fPIC,-fvisibility=hidden"]

# With fewer, an edit would recompile too much, and a large machine would have idle cores.
UNITY_FILES = 4


class BuildError(RuntimeError):
    """ninja is missing, or a step failed."""


class Step(NamedTuple):
    """One command, and the file that it makes. It runs in `ROOT`, which paths are relative to."""

    output: str
    inputs: list[str]
    command: list[str]
    depfile: str = ""
    """Where a compiler lists the headers that it read."""


def files(pattern: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for path in ROOT.glob(pattern))


def write_if_changed(name: str, text: str) -> str:
    """Returns `name`. A fresh timestamp would force a rebuild."""
    path = ROOT / name
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return name


def _unity_files(sources: list[str], stem: str, prelude: str = "") -> list[str]:
    """Deals the sources into a few files that include them, and returns those.

    Reading torch's headers takes longer than compiling most kernels. Any two sources may meet in one file, so
    their private names must differ.
    """
    written = []
    for number in range(UNITY_FILES):
        includes = "".join(f'#include "../../{source}"\n' for source in sources[number::UNITY_FILES])
        path = f"build/unity/{stem}_{number}{Path(sources[0]).suffix}"
        written.append(write_if_changed(path, prelude + includes))
    return written


def cpu_kernel_files(isa: str) -> list[str]:
    """The CPU kernels, for one instruction set (see cpu/runtime/isa.h)."""
    return _unity_files(files("cpu/*.cpp"), isa, f"#define PK_ISA_{isa.upper()}\n")


def cuda_files() -> list[str]:
    """The CUDA kernels. Convolution's take longest to compile, so they go first, and apart."""
    apart = files("cuda/conv*.cu")
    return apart + _unity_files([name for name in files("cuda/**/*.cu") if name not in apart], "cuda")


def architectures_source(folder: str, architectures: Sequence[str]) -> str:
    """Writes the source that tells `build_info` which GPUs an extension is for."""
    names = " ".join(architectures)
    text = f'namespace pk {{ const char* cuda_architectures() {{ return "{names}"; }} }}\n'
    return write_if_changed(f"{folder}/cuda_architectures.cpp", text)


def compile_step(compiler: Sequence[str], source: str, output: str) -> Step:
    """`compiler` is g++ or nvcc, and its flags."""
    depfile = f"{output}.d"
    return Step(output, [source], [*compiler, "-MD", "-MF", depfile, "-c", source, "-o", output], depfile)


def search_path() -> str:
    """pip puts ninja beside the interpreter, which is not on the PATH unless the environment is activated."""
    return os.environ.get("PATH", os.defpath) + os.pathsep + str(Path(sys.executable).parent)


def _find_ninja() -> str:
    ninja = shutil.which("ninja", path=search_path())
    if ninja is None:
        raise BuildError(
            f"ninja is neither on the PATH nor beside {sys.executable}. Install it with `pip install ninja`"
        )
    return ninja


def _ninja_script(folder: str, steps: Iterable[Step]) -> str:
    def escaped(text: str) -> str:
        return text.replace("$", "$$")

    def path(name: str) -> str:
        return escaped(name).replace(" ", "$ ").replace(":", "$:")

    lines = [f"builddir = {path(folder)}", "rule run", "  command = $line", "  description = building $out"]
    for step in steps:
        lines.append(f"build {path(step.output)}: run {' '.join(map(path, step.inputs))}")
        lines.append(f"  line = {escaped(shlex.join(step.command))}")
        if step.depfile:
            lines += [f"  depfile = {escaped(step.depfile)}", "  deps = gcc"]
    return "\n".join(lines) + "\n"


def build(folder: str, steps: Iterable[Step], *, quiet: bool = False) -> None:
    """Runs the steps that are out of date, `MAX_JOBS` at a time. Several processes may ask at once.

    Args:
        folder: Where ninja keeps its script and its records.
        quiet: Prints nothing, and puts the compilers' output in the error if there is one.
    """
    import fcntl  # not at the top, since the tests import this module on Windows too

    ninja, jobs = _find_ninja(), int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)
    (ROOT / folder).mkdir(parents=True, exist_ok=True)
    with open(ROOT / folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        script = write_if_changed(f"{folder}/build.ninja", _ninja_script(folder, steps))
        result = subprocess.run([ninja, "-f", script, f"-j{jobs}"], cwd=ROOT, capture_output=quiet, text=True)
    if result.returncode:
        output = f":\n{result.stdout}{result.stderr}" if quiet else ""
        raise BuildError(f"{folder} did not build{output}")
