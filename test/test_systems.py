"""What runs on Windows and macOS too, and how the tests that cannot are left out."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import points_kernels as pk
from points_kernels._core import system
from support.systems import what_it_lacks

PROGRAM = """
import sys, torch, torch_scatter
from torch.utils.data import DataLoader

def total(rows):
    return torch_scatter.scatter_sum(torch.tensor(rows), torch.tensor([0, 0])).item()

if __name__ == "__main__":
    print(*DataLoader([1.0, 2.0, 3.0, 4.0], 2, collate_fn=total, num_workers=1), sys.argv[1:])
    sys.exit(7)
"""


def test_run_reaches_a_loaders_worker_and_passes_on_arguments_and_status(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    arguments = ["two words", 'a"b', ""]
    run = [sys.executable, "-m", "points_kernels", "run", "--with", "torch_scatter", "--"]
    command = [*run, sys.executable, tmp_path / "program.py", *arguments]
    result = subprocess.run(command, cwd=Path(pk.__file__).parents[1], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (7, f"3.0 7.0 {arguments}\n"), result.stderr


def test_torchs_own_failure_inside_a_kernel_is_an_exception():
    """The result would take petabytes."""
    with pytest.raises(RuntimeError, match="scatter: out of memory for a tensor of shape"):
        pk.scatter(torch.zeros(1, 2**20), torch.tensor([0]), 2**30)


def raised_by(call):
    with pytest.raises(Exception) as raised:
        call()
    return raised.value


def test_only_a_tests_own_need_of_linux_is_excused(monkeypatch):
    monkeypatch.delattr(os, "register_at_fork", raising=False)
    assert "register_at_fork" in what_it_lacks(raised_by(lambda: os.register_at_fork))
    assert what_it_lacks(raised_by(lambda: pk.register_at_fork)) is None
    if sys.platform != "win32":
        assert what_it_lacks(raised_by(partial(system.call_in_forked_child, print))) is None
