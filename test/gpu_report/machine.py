"""Asks the given Python about its GPU and its versions."""

import json
import subprocess

from .runner import ROOT

PROBE = """
import importlib.util, json, os, platform, re, shutil, subprocess, sys, torch
from torch.utils.cpp_extension import CUDA_HOME

def found(pattern, *command):
    if not shutil.which(command[0]):
        return "not found"
    output = subprocess.run(command, capture_output=True, text=True).stdout
    return next(iter(re.findall(pattern, output)), "not found")

card = None
if torch.cuda.is_available():
    gpu = torch.cuda.get_device_properties(0)
    card = f"{gpu.name}; sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors"
print(json.dumps({
    "GPU": card or "none",
    "Driver": found(".+", "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
    "nvcc": found(r"V([0-9.]+)", f"{CUDA_HOME}/bin/nvcc" if CUDA_HOME else "nvcc", "--version"),
    "torch": torch.__version__,
    "spconv-triton": "installed" if importlib.util.find_spec("spconv_triton") else "not installed",
    "Python": platform.python_version(),
    "Host": f"{found('Model name: +(.+)', 'lscpu')}; {len(os.sched_getaffinity(0))} cores",
    "Commit": found(".+", "git", "describe", "--always", "--dirty"),
}))
"""


class ProbeError(Exception):
    pass


def describe(python: str, seconds: float) -> dict[str, str]:
    try:
        probe = subprocess.run(
            [python, "-c", PROBE], capture_output=True, text=True, timeout=seconds, cwd=ROOT
        )
    except subprocess.TimeoutExpired:
        raise ProbeError(f"torch did not answer within {seconds:g} s") from None
    except OSError as error:
        raise ProbeError(f"{python} does not run: {error.strerror}") from None
    if probe.returncode != 0:
        raise ProbeError(probe.stderr.strip().rpartition("\n")[2] or f"{python} failed")
    return json.loads(probe.stdout.splitlines()[-1])
