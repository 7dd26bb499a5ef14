"""The report's stages, with whatever gives a time first. Their limits suit 16 cores."""

import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .runner import ROOT, Stage

SECONDS = {
    "build": 80,
    "benchmarks": 50,
    "check": 35,
    "profile": 25,
    "peers": 90,
    "threads": 30,
    "tuning": 180,
    "spconv-triton": 40,
    "tests": 55,
    "sanitizer": 135,
}
FIRST_CALL_SECONDS = 15  # for a peer, in each row
DTYPES = ("float16", "bfloat16", "float32", "float64")
CORES = len(os.sched_getaffinity(0))
MAX_TEST_PROCESSES = 8  # each holds a CUDA context
WORK = ROOT / "build" / "gpu-report"

LOAD_THE_LIBRARY = """
import sys, torch, points_kernels as pk
pk.furthest_point_sample(torch.rand(1, 8, 3, device=sys.argv[1]), 2).tolist()
print("Built beforehand:", pk._C.build_info())
"""
CHECK_FAILURE = r"^(MISMATCH|ERROR|error): "
SANITIZER_FAILURE = r"^=+ (Invalid|Error|Warning|Program hit|Target application| +at .*gpu::)"


@dataclass(frozen=True)
class Setting:
    python: str
    times: Path
    """Where the benchmarks append their records."""
    device: str = "cuda"
    """Only a rehearsal runs on the CPU."""
    rehearsal: bool = False
    prebuilt: bool = False
    scans: Path | None = None
    wheels: tuple[Path, ...] = ()
    has_spconv_triton: bool = False
    time_scale: float = 1


def _stage(setting: Setting, name: str, commands: list[str] | dict[str, list[str]], **options: Any) -> Stage:
    labelled = commands if isinstance(commands, dict) else {"": commands}
    return Stage(name, SECONDS[name] * setting.time_scale, labelled, **options)


def _build(setting: Setting) -> Stage:
    if setting.prebuilt:
        load = [setting.python, "-c", LOAD_THE_LIBRARY, setting.device]
        return _stage(setting, "build", load, result="^Built beforehand", essential=True)
    environment = {"MAX_JOBS": str(CORES)}
    if setting.device == "cuda":
        environment |= {"FORCE_CUDA": "1", "TORCH_CUDA_ARCH_LIST": ""}
    build = [setting.python, "setup.py", "build_ext", "--inplace"]
    return _stage(
        setting, "build", build, failure=r"\berror\b|^FORCE_CUDA", environment=environment, essential=True
    )


def _timing_command(setting: Setting, module: str, device: str) -> list[str]:
    command = [setting.python, "-m", module, *([str(setting.scans)] if setting.scans else [])]
    return [*command, "--device", device, "--record", str(setting.times), *["--rehearse"] * setting.rehearsal]


def _benchmarks(setting: Setting, *options: str) -> list[str]:
    command = _timing_command(setting, "benchmarks", setting.device)
    command += ["--rounds", "1" if setting.rehearsal else "3", "--out", f"{WORK}/benchmarks"]
    return [*command, "--budget", f"{FIRST_CALL_SECONDS * setting.time_scale:g}", *options]


def _timing(setting: Setting, name: str, command: list[str], *, with_peers: bool = False) -> Stage:
    """The peers go into a folder of their own, and leave the given Python as it was."""
    environment = {}
    if with_peers and setting.wheels:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [f"{WORK}/peers", os.getenv("PYTHONPATH")]))
        install = [setting.python, "-m", "pip", "install", "--no-index", "--no-deps", "--upgrade"]
        install += ["--target", f"{WORK}/peers", *map(str, setting.wheels)]
        command = ["sh", "-c", f"{shlex.join(install)} && {shlex.join(command)}"]
    patterns = {"failure": r"^(FAILED|ERROR|error): ", "result": "^Successfully installed|^torch .*; "}
    return _stage(setting, name, command, shown=r"^\|", environment=environment, **patterns)


def _check_command(setting: Setting, dtype: str | None = None) -> list[str]:
    """Every case, or the quick ones of a dtype. A rehearsal takes a few."""
    command = [setting.python, "-m", "points_kernels", "check", "--device", setting.device]
    if setting.rehearsal:
        return [*command, "--quick", "--only", f"[{dtype or 'float32'}] grouping"]
    return [*command, "--quick", "--only", f"[{dtype}]"] if dtype else command


def _tests(setting: Setting) -> Stage:
    processes = min(MAX_TEST_PROCESSES, CORES)
    pytest = [setting.python, "-m", "pytest", "-v", "--tb=short", "-m", "gpu and not slow"]
    pytest += ["-n", str(processes), "--max-worker-restart=1000"]
    return _stage(
        setting,
        "tests",
        [*pytest, "test/cuda/test_real_gpu.py"] if setting.rehearsal else pytest,
        failure=r"\] (FAILED|ERROR) |^ERROR |^pytest: error|No module named",
        result=r"^=+ .*\d+ (passed|failed|skipped|errors?)\b.* in ",
        environment={"OMP_NUM_THREADS": str(max(1, CORES // processes))},
    )


def _sanitizer(setting: Setting) -> Stage:
    """`check` reaches every kernel. torch's own are left uninstrumented, which saves most of the time."""
    folders = [f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin", os.environ["PATH"]]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(folders)) or "compute-sanitizer"
    sanitizer = [program, "--error-exitcode=9", "--kernel-name", "kns=2pk3gpu"]
    commands = {
        f"{tool} {dtype}": [*sanitizer, f"--tool={tool}", *_check_command(setting, dtype)]
        for tool in ("memcheck", "racecheck")
        for dtype in DTYPES
    }
    if setting.device == "cpu":  # where there is nothing to sanitize
        commands = {dtype: _check_command(setting, dtype) for dtype in DTYPES}
    return _stage(
        setting,
        "sanitizer",
        commands,
        failure=f"{CHECK_FAILURE}|{SANITIZER_FAILURE}",
        result=r"^=+ \w+ SUMMARY",
        # In torch's pool, an access past the end of a tensor would land in the next one.
        environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "2"},
    )


def stages(setting: Setting) -> list[Stage]:
    tune = _timing_command(setting, "benchmarks.tune_peer", setting.device)
    spconv_triton = [
        _timing(setting, "tuning", tune, with_peers=True),
        _timing(setting, "spconv-triton", _benchmarks(setting, "--peers", "spconv-triton"), with_peers=True),
    ]
    return [
        _build(setting),
        _timing(setting, "benchmarks", _benchmarks(setting, "--alone")),
        _stage(setting, "check", _check_command(setting), failure=CHECK_FAILURE, result=r" agree$"),
        _timing(setting, "profile", _timing_command(setting, "benchmarks.profile", setting.device)),
        _timing(setting, "peers", _benchmarks(setting, "--peers", "^(?!spconv-triton)"), with_peers=True),
        _timing(setting, "threads", _timing_command(setting, "benchmarks.threads", "cpu")),
        *(spconv_triton if setting.has_spconv_triton else []),
        _tests(setting),
        _sanitizer(setting),
    ]
