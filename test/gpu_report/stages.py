"""The report's stages. Their time limits suit 16 cores, and add up to under nine minutes."""

import os
import shlex
import shutil
from pathlib import Path
from typing import Any

from .runner import ROOT, Stage

SECONDS = {
    "build": 65,
    "check": 30,
    "tests": 55,
    "sanitizer": 135,
    "peers": 110,
    "benchmarks": 110,
    "profile": 20,
}
DTYPES = ("float16", "bfloat16", "float32", "float64")
CORES = len(os.sched_getaffinity(0))
MAX_TEST_PROCESSES = 8  # each holds a CUDA context


def _cuda_tool(name: str) -> str:
    folders = [f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin", os.environ["PATH"]]
    return shutil.which(name, path=os.pathsep.join(folders)) or name


def _sanitizer_commands(check: list[str]) -> dict[str, list[str]]:
    """`check` reaches every kernel. torch's own are left uninstrumented, which saves most of the time."""
    sanitizer = [_cuda_tool("compute-sanitizer"), "--error-exitcode=9", "--kernel-name", "kns=2pk3gpu"]
    return {
        f"{tool} {dtype}": [*sanitizer, f"--tool={tool}", *check, "--quick", "--only", f"[{dtype}]"]
        for tool in ("memcheck", "racecheck")
        for dtype in DTYPES
    }


def stages(python: str, scans: Path | None, peers: Path | None, seconds: dict[str, float]) -> list[Stage]:
    work = ROOT / "build" / "gpu-report"
    scans_argument = [str(scans)] if scans else []
    check = [python, "-m", "points_kernels", "check", "--device", "cuda"]
    check_failure = r"^(MISMATCH|ERROR|error): "
    sanitizer_failure = r"^=+ (Invalid|Error|Warning|Program hit|Target application| +at .*gpu::)"

    # The peers go into a folder of their own, and leave the given Python as it was.
    with_peers, tune = {}, [python, "-m", "benchmarks.tune_peer", *scans_argument]
    tune += ["--seconds", f"{0.85 * seconds['peers']:.0f}"]
    if peers:
        with_peers["PYTHONPATH"] = os.pathsep.join(filter(None, [f"{work}/peers", os.getenv("PYTHONPATH")]))
        install = [python, "-m", "pip", "install", "--no-index", "--no-deps", "--upgrade"]
        install += ["--target", f"{work}/peers", *map(str, sorted(peers.glob("*.whl")))]
        tune = ["sh", "-c", f"{shlex.join(install)} && {shlex.join(tune)}"]

    def stage(name: str, commands: list[str] | dict[str, list[str]], **options: Any) -> Stage:
        return Stage(
            name, seconds[name], commands if isinstance(commands, dict) else {"": commands}, **options
        )

    processes = min(MAX_TEST_PROCESSES, CORES)
    pytest = [python, "-m", "pytest", "-v", "--tb=short", "-m", "gpu and not slow", "-n", str(processes)]
    return [
        stage(
            "build",
            [python, "setup.py", "build_ext", "--inplace"],
            failure=r"\berror\b|^FORCE_CUDA",
            environment={"FORCE_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "", "MAX_JOBS": str(CORES)},
        ),
        stage("check", check, failure=check_failure, result=r" agree$"),
        stage(
            "tests",
            [*pytest, "--max-worker-restart=1000"],
            failure=r"\] (FAILED|ERROR) |^ERROR |^pytest: error|No module named",
            result=r"^=+ .*\d+ (passed|failed|errors?)\b.* in ",
            environment={"OMP_NUM_THREADS": str(max(1, CORES // processes))},
        ),
        stage(
            "sanitizer",
            _sanitizer_commands(check),
            failure=f"{check_failure}|{sanitizer_failure}",
            result=r"^=+ \w+ SUMMARY",
            # In torch's pool, an access past the end of a tensor would land in the next one.
            environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "2"},
        ),
        stage("peers", tune, result=r"^Successfully installed|^Layer(?!.*: tuned$)", environment=with_peers),
        stage(
            "benchmarks",
            [python, "-m", "benchmarks", *scans_argument, "--device", "cuda", "--out", f"{work}/benchmarks"],
            failure=r"^FAILED: ",
            result=r"^(torch |\||- |$)",
            environment=with_peers,
        ),
        stage(
            "profile",
            [python, "-m", "benchmarks.profile", *scans_argument],
            result=r" ms of kernels ",
            environment=with_peers,
        ),
    ]
