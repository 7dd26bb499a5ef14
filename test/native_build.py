"""Builds the tests' own shared libraries with g++, incrementally."""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
TORCH = Path(torch.__file__).parent

FLAGS = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno", "-Wall"]
FLAGS += [
    "-DTORCH_TARGET_VERSION=0x020a000000000000",
    f"-I{ROOT / 'include'}",
    f"-isystem{TORCH / 'include'}",
]
SANITIZERS = ["-O1", "-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def _rules(units, link_flags):
    yield "rule compile\n  command = g++ $flags -MMD -MF $out.d -c $in -o $out"
    yield "  depfile = $out.d\n  deps = gcc"
    yield "rule link\n  command = g++ -shared $in -o $out $flags"
    for source, flags in units.items():
        relative = source.relative_to(ROOT)
        yield f"build {relative}.o: compile ../../{relative}\n  flags = {shlex.join(FLAGS + flags)}"
    yield f"build library.so: link {' '.join(f'{source.relative_to(ROOT)}.o' for source in units)}"
    yield f"  flags = {shlex.join([f'-L{TORCH}/lib', '-ltorch_cpu', *link_flags])}\n"


def build_library(name, units, link_flags):
    """Compiles each source in `units` with its flags, and returns the library. Processes may ask at once."""
    folder = ROOT / "build" / f"{name}-torch-{torch.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    ninja = shutil.which("ninja", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if ninja is None:
        raise RuntimeError(f"the {name} is built with ninja: pip install ninja")
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "build.ninja").write_text("\n".join(_rules(units, link_flags)))
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count()))
        result = subprocess.run([ninja, "-j", jobs], cwd=folder, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"the {name} did not build:\n{result.stdout}{result.stderr}")
    return folder / "library.so"
