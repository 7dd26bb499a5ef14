"""Compiles cuda/ and the emulator into one library, incrementally."""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TORCH = Path(torch.__file__).parent

# glibc's fortified longjmp refuses to change stacks.
FLAGS = "-std=c++20 -O2 -fPIC -fvisibility=hidden -ffp-contract=off -fno-math-errno -fno-strict-aliasing"
FLAGS += (
    " -U_FORTIFY_SOURCE -Wall -Wno-unknown-pragmas -DPK_EMULATED -DTORCH_TARGET_VERSION=0x020a000000000000"
)
KERNEL_FLAGS = "-x c++ -fsanitize=thread,alignment --param=tsan-instrument-func-entry-exit=0"
WRAPPED = ("__assert_fail", "torch_get_const_data_ptr", "torch_get_mutable_data_ptr")


def _rules():
    includes = [
        f"-I{HERE / 'include'}",
        f"-I{ROOT / 'include'}",
        f"-I{ROOT / 'cuda'}",
        f"-isystem{TORCH / 'include'}",
    ]
    libraries = [
        f"-L{TORCH / 'lib'}",
        "-ltorch_cpu",
        "-Wl,--no-undefined",
        *(f"-Wl,--wrap={name}" for name in WRAPPED),
    ]
    yield "rule compile"
    yield f"  command = g++ {FLAGS} {shlex.join(includes)} $extra -MMD -MF $out.d -c $in -o $out"
    yield "  depfile = $out.d\n  deps = gcc"
    yield f"rule link\n  command = g++ -shared $in -o $out {shlex.join(libraries)}"
    objects = []
    # With the runtime first, the linker keeps its unchecked copies of the standard library.
    for source in [
        *sorted(HERE.glob("runtime/*.cpp")),
        *HERE.glob("*.cu"),
        *sorted(ROOT.glob("cuda/**/*.cu")),
    ]:
        relative = source.relative_to(ROOT)
        objects.append(f"{relative}.o")
        yield f"build {objects[-1]}: compile ../../{relative}"
        yield f"  extra = {KERNEL_FLAGS if source.suffix == '.cu' else ''}"
    yield f"build emulated.so: link {' '.join(objects)}\n"


def build():
    """Returns the library's path. Several processes may ask at once."""
    folder = ROOT / "build" / f"emulator-torch-{torch.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    ninja = shutil.which("ninja", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if ninja is None:
        raise RuntimeError("the emulator is built with ninja: pip install ninja")
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "build.ninja").write_text("\n".join(_rules()))
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count()))
        result = subprocess.run([ninja, "-j", jobs], cwd=folder, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"the emulator did not build:\n{result.stdout}{result.stderr}")
    return folder / "emulated.so"
