"""Under `run --cpu`, a program that was written for a GPU runs. Its cases are in support/gpu_program.py."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

import points_kernels as pk
from points_kernels.cli import _run, main
from support import gpu_program

ROOT = Path(pk.__file__).parents[1]


def environment_of(*options):
    with patch.object(_run, "become") as become, patch.dict(os.environ, PYTHONPATH=str(ROOT)):
        main(["run", *options, "--", "python"])
    return become.call_args.args[1]


def failures(folder, *cases):
    command = [sys.executable, gpu_program.__file__, *cases]
    return json.loads(subprocess.check_output(command, env=environment_of("--cpu"), cwd=folder, timeout=600))


@pytest.fixture(scope="module")
def quick_failures(tmp_path_factory):
    return failures(tmp_path_factory.mktemp("program"))


@pytest.mark.parametrize("case", gpu_program.QUICK)
def test_a_program_for_a_gpu(quick_failures, case):
    assert case not in quick_failures, quick_failures[case]


@pytest.mark.full
@pytest.mark.parametrize("case", ["compiled", "ranks"])
def test_compilation_ranks_and_their_workers(tmp_path, case):
    assert failures(tmp_path, case) == {}


def test_it_waits_for_torch():
    script = (
        "import sys, importlib.util as u; assert u.find_spec('torch').origin and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], env=environment_of("--cpu"), check=True)


@pytest.mark.full
def test_torch_is_left_alone_unless_it_is_asked_for():
    script = "import torch; assert torch.zeros is torch._C._VariableFunctions.zeros"
    subprocess.run([sys.executable, "-c", script], env=environment_of(), check=True)
