"""Runs a script as `python script.py` would, but in a fork of a process that has already imported torch."""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path
from subprocess import CompletedProcess
from tempfile import TemporaryDirectory

import torch

TIMEOUT = 600  # seconds

# The package is left out, so that each script has to import what it uses. torch's optimisers need dynamo.
PRELOADED = ["torch", "torch._dynamo"]


def fork_server():
    """The context that forks from such a process. Windows can only start a new one."""
    if sys.platform == "win32":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)  # on each call, since importing the benchmarks sets it too
    return context


def _become(argv, folder, logs):
    for descriptor, log in enumerate(logs, start=1):
        with open(log, "wb") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(folder)
    sys.argv = argv
    sys.path.insert(0, str(Path(argv[0]).parent))
    torch.set_num_threads(1)
    runpy.run_path(argv[0], run_name="__main__")


def run_script(script, *arguments, cwd="."):
    """Returns what `subprocess.run` does with `capture_output` and `text`. The script gets one thread."""
    argv = [str(Path(script).resolve()), *map(str, arguments)]
    with TemporaryDirectory() as folder:
        logs = Path(folder, "stdout"), Path(folder, "stderr")
        process = fork_server().Process(target=_become, args=(argv, Path(cwd).resolve(), logs))
        process.start()
        try:
            process.join(TIMEOUT)
        finally:
            process.kill()
            process.join()
        return CompletedProcess(argv, process.exitcode, *(log.read_text() for log in logs))
