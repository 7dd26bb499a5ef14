"""Runs a script under torchrun."""

import os
import subprocess
import sys
from pathlib import Path

import points_kernels
from support.systems import GLOO_SETTINGS


def on_two_ranks(*command):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    settings = {
        "PYTHONPATH": str(Path(points_kernels.__file__).parents[1]),
        "OMP_NUM_THREADS": "1",
        **GLOO_SETTINGS,
    }
    command = [*torchrun, "--nproc-per-node", "2", *command]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)
