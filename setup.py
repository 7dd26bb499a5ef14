"""Builds the kernels as a library, against torch's stable ABI, and the extension `_C` that loads it.

A build serves the processor and the GPUs of this machine. docs/install.md lists the variables that change
that, and tools/build_wheel sets those of a build for another system.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.append(str(Path(__file__).resolve().parent / "tools"))

import build_driver as driver
from schemas import read_schemas

PLATFORM = sysconfig.get_platform()  # a cross-build gives it in _PYTHON_HOST_PLATFORM
FOR_WINDOWS, FOR_MACOS = PLATFORM.startswith("win"), PLATFORM.startswith("macosx")
FOLDER = f"build/{PLATFORM}"

LIBRARY = "libpoints_kernels"
MODULE_SOURCE = "cpu/runtime/module.cpp"
OLDEST_TORCH = (2, 10)

# Widest first, each with a macro that the compiler defines for a processor that has it.
X86_ISAS = {"avx512": "__AVX512BW__", "avx2": "__AVX2__", "baseline": "__x86_64__"}

# Clusters often export these. They would reach the code that has to run on any processor.
WIDENING_FLAG = re.compile(r"-m(arch=|cpu=|amx|avx|bmi|f16c|fma|gfni|lzcnt|movbe|popcnt|ss+e)")

# Code that is seldom run compiles sooner with these.
GLUE_OPTIMISATION, FALLBACK_OPTIMISATION = "-O1", "-Og"

# PTX for compute_90 lets every later GPU run the code; PTX for a newer one would not serve sm_100.
ALL_ARCHITECTURES = "7.5 8.0 8.6 8.9 9.0+PTX 10.0 12.0"
OLDEST_ARCHITECTURE = 75
OLDEST_NVCC = 12  # for C++20


def python_paths() -> dict[str, str]:
    """sysconfig's, for the Python that will load the build."""
    prefix = os.environ.get("POINTS_KERNELS_CROSS_PYTHON")
    if not prefix:
        return sysconfig.get_paths()
    bases = dict.fromkeys(["base", "platbase", "installed_base", "installed_platbase"], prefix)
    paths = sysconfig.get_paths("nt" if FOR_WINDOWS else "posix_prefix", bases)
    return paths | {"include": f"{prefix}/include"} if FOR_WINDOWS else paths  # "nt" says Include


def find_torch() -> Path | None:
    """The folder of a torch to build against.

    Any will do, so this looks past pip's isolation for the installed one. That saves gigabytes of download.
    """
    folders = [] if "POINTS_KERNELS_CROSS_PYTHON" in os.environ else sys.path
    for torch in metadata.distributions(name="torch", path=[*folders, python_paths()["platlib"]]):
        if tuple(map(int, torch.version.split(".")[:2])) >= OLDEST_TORCH:
            return Path(str(torch.locate_file("torch")))
    return None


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


def words_of(*variables: str) -> list[str]:
    words = [word for variable in variables for word in shlex.split(os.environ.get(variable, ""))]
    return [word for word in words if not WIDENING_FLAG.match(word)]


def find_compiler() -> list[str]:
    compiler = words_of("CXX") or ["c++"]
    if not shutil.which(compiler[0]):
        sys.exit(f"error: there is no C++ compiler called {compiler[0]}. Install g++, or name another in CXX")
    return compiler


def choose_isa(compiler: list[str]) -> str:
    """The instruction set to build, or "all"."""
    wanted = os.environ.get("POINTS_KERNELS_BUILD_ISA", "")
    if wanted not in ("", "all", *X86_ISAS):
        sys.exit(f"POINTS_KERNELS_BUILD_ISA must be all, baseline, avx2 or avx512; got {wanted}")
    if not PLATFORM.endswith(("x86_64", "amd64")):
        return "baseline"
    return wanted or widest_isa(compiler)


def widest_isa(compiler: list[str]) -> str:
    macros = subprocess.check_output(
        [*compiler, "-march=native", "-dM", "-E", "-xc++", os.devnull], text=True
    )
    return next(isa for isa, macro in X86_ISAS.items() if macro in macros.split())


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
    import torch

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


def compile_steps(compiler: list[str], sources: list[str], part: str) -> list[driver.Step]:
    return [
        driver.compile_step(compiler, source, f"{FOLDER}/{part}/{Path(source).name}.o") for source in sources
    ]


def cpu_steps(compiler: list[str], isa: str) -> list[driver.Step]:
    """Where objects share a template the linker keeps the first copy, so the best optimised come first."""
    isas = list(X86_ISAS) if isa == "all" else [isa]
    steps = compile_steps(compiler, [file for each in isas for file in driver.cpu_kernel_files(each)], "cpu")
    shared = [source for source in driver.files("cpu/*/*.cpp") if source != MODULE_SOURCE]
    steps += compile_steps(compiler if isa == "all" else [*compiler, f"-DPK_ONLY_ISA={isa}"], shared, isa)
    if "baseline" not in isas:  # the build may yet be loaded on a lesser processor
        steps += compile_steps(
            [*compiler, FALLBACK_OPTIMISATION], driver.cpu_kernel_files("baseline"), "fallback"
        )
    return steps


class Cuda:
    """Builds cuda/. torch's own rules would miss changes to headers, and tie nvcc's version to torch's."""

    def __init__(self, nvcc: str) -> None:
        self.nvcc = nvcc
        release = self._ask("--version").partition("release ")[2].partition(",")[0]
        if float(release) < OLDEST_NVCC:
            sys.exit(
                f"error: {nvcc} is release {release}, but the build needs {OLDEST_NVCC} or later."
                " Name a newer toolkit in CUDA_HOME, or set FORCE_ONLY_CPU=1"
            )
        self.architectures = choose_architectures(self._ask("--list-gpu-code").split())

    def steps(self, torch: Path) -> list[driver.Step]:
        flags = [*driver.NVCC_FLAGS, *driver.PREPROCESSOR_FLAGS, f"-isystem={torch / 'include'}"]
        flags += [f"-gencode=arch=compute_{name.split('_')[1]},code={name}" for name in self.architectures]
        programs = [word for word in words_of("CXX") if shutil.which(word)]  # a launcher may come first
        flags += ["-ccbin", programs[-1]] if programs else []
        return compile_steps([self.nvcc, *flags], driver.cuda_files(), "cuda")

    def link_flags(self) -> list[str]:
        """Asks nvcc for its folders, since the one on the PATH may be a wrapper that lies outside them."""
        settings = self._ask("--dryrun", "probe.cu")
        flags = re.findall(r'"(-L[^"]+)"', settings)
        flags += [f"-L{top}/lib" for top in re.findall(r"^#\$ TOP=(.*)", settings, re.MULTILINE)]
        hidden = "-Wl,--exclude-libs,libcudart_static.a"  # torch has its own copy
        return [*flags, "-lcudart_static", "-ldl", "-lrt", hidden]

    def _ask(self, *arguments: str) -> str:
        return subprocess.check_output([self.nvcc, *arguments], stderr=subprocess.STDOUT, text=True)


def link_steps(
    cxx: list[str], kernels: list[str], module: list[str], torch: Path, cuda: Cuda | None
) -> list[driver.Step]:
    """Each output has the last name of its extension.

    The stable ABI lives in torch_cpu. torch's other libraries would tie us to one release.
    """

    def link(name: str, inputs: list[str], *flags: str) -> driver.Step:
        output = f"{FOLDER}/{name}.so"
        command = [*cxx, "-shared", "-O3", *inputs, "-o", output, *flags, *words_of("LDFLAGS")]
        return driver.Step(output, inputs, command)

    if FOR_WINDOWS:  # one file, since no program that MSVC builds could call the library
        python = f"{python_paths()['data']}/libs/python{sysconfig.get_config_var('py_version_nodot')}.lib"
        return [link("_C", kernels + module, "-s", str(torch / "lib/torch_cpu.lib"), python)]
    if FOR_MACOS:
        library_flags = [f"-Wl,-install_name,@rpath/{LIBRARY}.so", "-Wl,-rpath,@loader_path/../../torch/lib"]
        module_flags = ["-Wl,-rpath,@loader_path/lib", "-Wl,-undefined,dynamic_lookup"]
    else:
        library_flags = [*(cuda.link_flags() if cuda else []), "-pthread", f"-Wl,-soname,{LIBRARY}.so"]
        module_flags = ["-Wl,-rpath,$ORIGIN/lib"]
    library = link(LIBRARY, kernels, f"-L{torch / 'lib'}", "-ltorch_cpu", *library_flags)
    return [library, link("_C", [*module, library.output], *module_flags)]


def build_steps(torch: Path) -> list[driver.Step]:
    """They go to one run of ninja, so that no core waits."""
    cxx = find_compiler()
    compiler = [*cxx, "-DNDEBUG", "-fwrapv", "-fPIC", *words_of("CPPFLAGS", "CFLAGS", "CXXFLAGS")]
    compiler += [*driver.CXX_FLAGS, *driver.PREPROCESSOR_FLAGS, f"-isystem{torch / 'include'}"]
    cuda = Cuda(nvcc) if (nvcc := find_nvcc()) else None

    kernels = cuda.steps(torch) if cuda else []  # the longest first
    kernels += cpu_steps(compiler, choose_isa(cxx))
    if not FOR_WINDOWS:
        write_schemas()
        kernels += compile_steps([*compiler, GLUE_OPTIMISATION], driver.files("library/*.cpp"), "library")

    includes = [f"-I{folder}" for folder in [*pybind11_includes(), python_paths()["include"]]]
    sources = [MODULE_SOURCE, driver.architectures_source(FOLDER, cuda.architectures if cuda else [])]
    module = compile_steps([*compiler, GLUE_OPTIMISATION, *includes], sources, "module")
    objects = [[step.output for step in steps] for steps in (kernels, module)]
    return kernels + module + link_steps(cxx, objects[0], objects[1], torch, cuda)


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        if os.name == "nt":
            sys.exit(
                "error: points-kernels cannot be compiled on Windows. Install its wheel: see docs/install.md"
            )
        torch = find_torch() or sys.exit("error: the build needs torch 2.10 or later: pip install torch")
        sys.path.append(str(torch.parent))  # for `visible_gpus`
        try:
            driver.build(FOLDER, build_steps(torch))
        except driver.BuildError as error:
            sys.exit(f"error: {error}")
        for extension in self.extensions:
            destination = Path(self.get_ext_fullpath(extension.name))
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(f"{FOLDER}/{extension.name.rpartition('.')[2]}.so", destination)

    def get_ext_filename(self, name: str) -> str:
        """The library serves any Python or none, and a cross-build cannot use this interpreter's tag."""
        if name.endswith(LIBRARY) or "POINTS_KERNELS_CROSS_PYTHON" in os.environ:
            return name.replace(".", "/") + (".pyd" if FOR_WINDOWS else ".so")
        return super().get_ext_filename(name)


if __name__ == "__main__":
    names = ["_C"] if FOR_WINDOWS else ["_C", f"lib.{LIBRARY}"]
    setup(
        ext_modules=[Extension(f"points_kernels.{name}", sources=[]) for name in names],
        cmdclass={"build_ext": BuildKernels},
        setup_requires=[] if find_torch() else ["torch>={}.{}".format(*OLDEST_TORCH)],
    )
