"""Builds the kernels as a library, against torch's stable ABI, and the extension `_C` that loads it.

CUDA is built whenever nvcc is found. FORCE_CUDA=1 makes a missing nvcc an error, and FORCE_ONLY_CPU=1 ignores
it. The build serves the GPUs that torch sees, or every supported one if it sees none. TORCH_CUDA_ARCH_LIST,
as in "8.6;9.0+PTX" or "all", overrides that.
"""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

sys.path.append(str(Path(__file__).resolve().parent / "tools"))

import build_driver as driver
from schemas import read_schemas

LIBRARY = "libpoints_kernels"
MODULE_SOURCE = "cpu/runtime/module.cpp"

ISAS = ["baseline", "avx2", "avx512"] if platform.machine() in ("x86_64", "AMD64") else ["baseline"]

# PTX for compute_90 lets every later GPU run the code; PTX for a newer one would not serve sm_100.
ALL_ARCHITECTURES = "7.5 8.0 8.6 8.9 9.0+PTX 10.0 12.0"
OLDEST_ARCHITECTURE = 75


def write_schemas() -> str:
    """Writes the list that library/define_ops.cpp includes."""
    lines = [f"{json.dumps(schema)},\n" for schema in read_schemas(driver.ROOT / "points_kernels" / "ops")]
    return driver.write_if_changed("build/schemas.inc", "".join(lines))


def pybind11_includes() -> list[str]:
    """Prefers the pybind11 package, and otherwise relies on the copy among torch's headers."""
    if find_spec("pybind11") is None:
        return []
    import pybind11

    return [pybind11.get_include()]


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def find_nvcc() -> str | None:
    if is_set("FORCE_ONLY_CPU"):
        if is_set("FORCE_CUDA"):
            sys.exit("FORCE_CUDA and FORCE_ONLY_CPU are both set; unset one")
        return None
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which(f"{home}/bin/nvcc") if home else None
    nvcc = nvcc or shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None and is_set("FORCE_CUDA"):
        sys.exit("FORCE_CUDA is set, but there is no nvcc in CUDA_HOME, on the PATH or in /usr/local/cuda")
    return nvcc


def visible_gpus() -> list[tuple[int, int]]:
    """Their compute capabilities, oldest first."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return sorted({torch.cuda.get_device_capability(index) for index in range(count)})


def choose_architectures(known: list[str]) -> list[str]:
    """What to build, by nvcc's names. `known` lists the machine code that it can make."""

    def buildable(number: str) -> bool:
        return int(number) >= OLDEST_ARCHITECTURE and f"sm_{number}" in known

    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if not wanted:
        present = [f"{major}{minor}" for major, minor in visible_gpus()]
        present = [number for number in present if int(number) >= OLDEST_ARCHITECTURE]
        # A GPU that is newer than nvcc runs the PTX of the full build.
        if present and all(map(buildable, present)):
            return [*(f"sm_{number}" for number in present), f"compute_{present[-1]}"]

    named, chosen = wanted.lower() not in ("", "all"), []
    for item in (wanted if named else ALL_ARCHITECTURES).replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", item)
        if not match:
            sys.exit(f"TORCH_CUDA_ARCH_LIST must be all, or hold entries like 8.6 or 9.0+PTX; got {item}")
        number = match[1] + match[2]
        if buildable(number):
            chosen += [f"sm_{number}", f"compute_{number}"] if match[3] else [f"sm_{number}"]
        elif named:
            print(
                f"warning: skipping GPU architecture {item}: below 7.5, or unknown to nvcc", file=sys.stderr
            )
    if not chosen:
        sys.exit("nvcc knows none of the GPU architectures; set FORCE_ONLY_CPU=1 to build without")
    return list(dict.fromkeys(chosen))


def compile_steps(compiler: list[str], sources: list[str], folder: str) -> list[driver.Step]:
    return [driver.compile_step(compiler, source, f"{folder}/{Path(source).name}.o") for source in sources]


def cpu_steps(python_flags: list[str]) -> list[driver.Step]:
    """`python_flags` are those of every extension, with the user's CFLAGS."""
    compiler = [*shlex.split(cpp_extension.get_cxx_compiler()), *python_flags]
    compiler += [*driver.CXX_FLAGS, *driver.PREPROCESSOR_FLAGS]
    compiler += [f"-isystem{folder}" for folder in cpp_extension.include_paths()]
    sources = [source for isa in ISAS for source in driver.cpu_kernel_files(isa)]
    sources += [source for source in driver.files("cpu/*/*.cpp") if source != MODULE_SOURCE]
    return compile_steps(compiler, sources, "build/cpu")


class Cuda:
    """Builds cuda/. torch's own rules would miss changes to headers, and tie nvcc's version to torch's."""

    def __init__(self, nvcc: str) -> None:
        self.nvcc = nvcc
        self.architectures = choose_architectures(self._ask("--list-gpu-code").split())

    def library_dirs(self) -> list[str]:
        """Asks nvcc, since the one on the PATH may be a wrapper that lies outside its toolkit."""
        settings = self._ask("--dryrun", "probe.cu")
        top = re.findall(r"^#\$ TOP=(.*)", settings, re.MULTILINE)
        return re.findall(r'"-L([^"]+)"', settings) + [f"{folder}/lib" for folder in top]

    def steps(self) -> list[driver.Step]:
        flags = [*driver.NVCC_FLAGS, *driver.PREPROCESSOR_FLAGS]
        flags += [f"-isystem={folder}" for folder in cpp_extension.include_paths()]
        flags += [f"-gencode=arch=compute_{name.split('_')[1]},code={name}" for name in self.architectures]
        flags += ["-ccbin", os.environ["CXX"]] if "CXX" in os.environ else []
        return compile_steps([self.nvcc, *flags], driver.cuda_files(), "build/cuda")

    def _ask(self, *arguments: str) -> str:
        return subprocess.check_output([self.nvcc, *arguments], stderr=subprocess.STDOUT, text=True)


class BuildKernels(cpp_extension.BuildExtension):
    def run(self) -> None:
        try:
            self._cuda = Cuda(nvcc) if (nvcc := find_nvcc()) else None
            super().run()
        except driver.BuildError as error:
            sys.exit(f"error: {error}")

    def get_ext_filename(self, name: str) -> str:
        """The library serves any Python or none, so its name has no interpreter's tag."""
        return f"{name.replace('.', '/')}.so" if name.endswith(LIBRARY) else super().get_ext_filename(name)

    def build_extension(self, target: Extension) -> None:
        cuda = self._cuda
        architectures = driver.architectures_source("build", cuda.architectures if cuda else [])
        target.depends.append(architectures)  # so that the library is linked again when CUDA comes or goes
        if target.name.endswith(LIBRARY):
            self._add_kernels(target)
        else:
            target.sources.append(architectures)
            target.library_dirs.append(str(Path(self.get_ext_fullpath(target.name)).with_name("lib")))
        super().build_extension(target)

    def _add_kernels(self, target: Extension) -> None:
        """Both devices' kernels compile in one run of ninja, so that neither waits for the other."""
        steps = cpu_steps(self.compiler.compiler_so[1:])
        if self._cuda:
            steps = self._cuda.steps() + steps  # the longest first
            target.library_dirs += self._cuda.library_dirs()
            target.libraries += ["cudart_static", "dl", "rt"]
            target.extra_link_args += ["-Wl,--exclude-libs,libcudart_static.a"]  # torch has its own copy
        driver.build("build/kernels", steps)
        target.extra_objects = [step.output for step in steps]
        target.depends += target.extra_objects


def shared_object(name: str, sources: list[str], library: str, link_flag: str) -> Extension:
    target = cpp_extension.CppExtension(
        name,
        sources=sources,
        depends=driver.files("cpu/*/*.h") + driver.files("include/**/*.h"),
        include_dirs=[str(driver.ROOT / "include"), *pybind11_includes()],
        define_macros=[driver.STABLE_ABI],
        extra_compile_args={"cxx": driver.CXX_FLAGS},
        extra_link_args=[link_flag],
    )
    target.libraries = [library]
    return target


def kernel_library() -> Extension:
    sources = driver.files("library/*.cpp")
    # The stable ABI lives in libtorch_cpu. torch's other libraries would tie us to one release.
    target = shared_object(f"points_kernels.lib.{LIBRARY}", sources, "torch_cpu", f"-Wl,-soname,{LIBRARY}.so")
    target.depends.append(write_schemas())
    return target


def extension() -> Extension:
    return shared_object("points_kernels._C", [MODULE_SOURCE], "points_kernels", "-Wl,-rpath,$ORIGIN/lib")


if __name__ == "__main__":
    os.environ["PATH"] = driver.search_path()  # torch looks for ninja there alone
    setup(ext_modules=[kernel_library(), extension()], cmdclass={"build_ext": BuildKernels})
