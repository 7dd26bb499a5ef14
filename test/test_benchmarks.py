"""No job and no peer can lose the benchmark its other rows."""

import os
import subprocess
import sys
import time

import pytest
import torch

from benchmarks.__main__ import run
from benchmarks.comparison import Limits, compare, three_digits
from benchmarks.harness import Job, best_times, deferred
from benchmarks.worker import Worker
from support.native_build import ROOT

CPU = torch.device("cpu")


def test_a_peer_that_fails_disagrees_or_dawdles_costs_only_itself():
    def equal(ours, theirs):
        assert ours == theirs, f"{ours} is not {theirs}"

    peers = {
        "unbuilt": deferred("no_such_peer", lambda module: module.run),
        "wrong": lambda: 2,
        "slow": lambda: time.sleep(600),
        "sound": lambda: time.sleep(0.002) or 1,
    }
    outcome = compare(Job(lambda: 1, peers, equal), CPU, Limits(2, first_call=0.5, timing=10))
    assert outcome.cells[1] == "sound" and outcome.ratio > 1
    assert outcome.notes == [
        "unbuilt does not run: ModuleNotFoundError: No module named 'no_such_peer'",
        "slow took over 0.5 s for its first call",
    ]
    [failure] = outcome.failures
    assert failure.startswith("wrong disagrees: AssertionError: 1 is not 2")


def test_a_slow_contender_sits_out_once_it_has_used_its_budget():
    calls = []
    best = best_times({"slow": lambda: calls.append(time.sleep(0.2))}, 5, CPU, budget=0.3)
    assert len(calls) == 2 and best["slow"] >= 0.2


@pytest.mark.parametrize(("value", "text"), [(0.012345, "0.0123"), (1.2345, "1.23"), (1234.5, "1230")])
def test_times_have_three_significant_digits(value, text):
    assert three_digits(value) == text


SUITE = """
import os, time
from pathlib import Path
from benchmarks.comparison import Outcome

class Troubled:
    title = hardware = lambda self: "a machine"

    def tables(self):
        return [(["Job", "Ours"], ["first", "raises", "crashes", "hangs", "last"])]

    def measure(self, name):
        if name == "raises":
            raise RuntimeError("no luck")
        if name == "crashes":
            os.abort()
        if name == "hangs":
            time.sleep(600)
        return Outcome([f"after {Path('out/table.md').read_text().count('failed')} failures"])
"""


def test_a_job_that_raises_crashes_or_hangs_costs_only_its_row(tmp_path, monkeypatch):
    (tmp_path / "troubled.py").write_text(SUITE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    from troubled import Troubled

    worker = Worker(Troubled, 20)
    try:
        assert run(worker, "", tmp_path / "out") == 1
    finally:
        worker.stop()
    assert (tmp_path / "out/table.md").read_text().splitlines()[4:] == [
        "| first | after 0 failures |",
        "| raises | failed |",
        "| crashes | failed |",
        "| hangs | failed |",
        "| last | after 3 failures |",
        "",
        "- raises: RuntimeError: no luck",
        "- crashes: its process died",
        "- hangs: took over 20 s",
    ]


def test_the_command_times_the_chosen_rows(tmp_path):
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        "--only",
        "voxelise sweep",
        "--rounds",
        "1",
        "--out",
        tmp_path,
    ]
    subprocess.run(command, cwd=ROOT, check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    [row] = (tmp_path / "table.md").read_text().splitlines()[4:-1]
    assert row.startswith("| Voxelise sweep at 5 cm | ") and "| torch.unique |" in row
