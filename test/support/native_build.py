"""Builds the tests' own shared libraries with g++: incrementally if there is a ninja."""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
TORCH = Path(torch.__file__).parent
JOBS = int(os.environ.get("MAX_JOBS") or os.cpu_count())

FLAGS = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno", "-Wall"]
FLAGS += [
    "-DTORCH_TARGET_VERSION=0x020a000000000000",
    f"-I{ROOT / 'include'}",
    f"-isystem{TORCH / 'include'}",
]
SANITIZERS = ["-O1", "-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def _steps(units, link_flags):
    """Each output, with its inputs and its command. The library comes last."""
    objects = {f"{'-'.join(source.relative_to(ROOT).parts)}.o": source for source in units}
    for target, source in objects.items():
        yield (
            target,
            [str(source)],
            ["g++", *FLAGS, *units[source], "-MMD", "-MF", f"{target}.d", "-c", str(source), "-o", target],
        )
    libraries = [f"-L{TORCH / 'lib'}", "-ltorch_cpu", *link_flags]
    yield "library.so", list(objects), ["g++", "-shared", *objects, "-o", "library.so", *libraries]


def _run(command, folder):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{folder.name} did not build:\n{result.stdout}{result.stderr}")


def _build_changed(ninja, steps, folder):
    rules = ["rule run\n  command = $line\n  depfile = $out.d"]
    for target, inputs, command in steps:
        paths = " ".join(path.replace(" ", "$ ") for path in inputs)
        rules.append(f"build {target}: run {paths}\n  line = {shlex.join(command)}")
    rules[-1] += "\n  depfile =\n"
    (folder / "build.ninja").write_text("\n".join(rules))
    _run([ninja, f"-j{JOBS}"], folder)


def _build_all(steps, folder):
    sources = (path for part in ("include", "cpu", "cuda", "test") for path in (ROOT / part).rglob("*"))
    newest = max(path.stat().st_mtime for path in sources if path.suffix in (".h", ".cpp", ".cuh", ".cu"))
    if (folder / "library.so").exists() and (folder / "library.so").stat().st_mtime > newest:
        return
    *compiles, link = (command for _, _, command in steps)
    with ThreadPoolExecutor(JOBS) as pool:
        list(pool.map(lambda command: _run(command, folder), compiles))
    _run(link, folder)


def build_library(name, units, link_flags):
    """Compiles each source in `units` with its flags, and returns the library. Processes may ask at once."""
    folder = ROOT / "build" / f"{name}-torch-{torch.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    ninja = shutil.which("ninja", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        steps = _steps(units, link_flags)
        _build_changed(ninja, steps, folder) if ninja else _build_all(steps, folder)
    return folder / "library.so"
