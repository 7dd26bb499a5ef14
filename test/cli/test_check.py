"""`check` names what failed, and goes on."""

import pytest
import torch

from points_kernels.cli import _check, main
from points_kernels.cli._check_cases import Case, stress_cases

ONES = (torch.ones(3),)


def check(monkeypatch, *cases):
    monkeypatch.setattr(_check, "cases", lambda *_: cases)
    return main(["check", "--device", "cpu", "--quick"])


def test_runs_without_a_gpu(capsys):
    assert main(["check", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.count("agree") == 4


def test_reports_a_mismatch(capsys, monkeypatch):
    assert check(monkeypatch, Case("drifting", lambda x: x + torch.rand(()), ONES)) == 1
    assert "MISMATCH: drifting, float32, one thread: result 0" in capsys.readouterr().out


def test_reports_a_result_that_changes_between_runs_within_the_tolerance(capsys, monkeypatch):
    def flickering(x):
        return x + 1e-6 * torch.rand(3)

    assert check(monkeypatch, Case("once", flickering, ONES), Case("often", flickering, ONES, runs=20)) == 1
    out = capsys.readouterr().out
    assert "MISMATCH: often, float32, one thread: result 0 changed in run 2" in out
    assert "MISMATCH: once" not in out


def test_names_a_case_that_raises_and_goes_on(capsys, monkeypatch):
    assert check(monkeypatch, Case("broken", lambda x: x[7], ONES), Case("sound", torch.neg, ONES)) == 1
    out = capsys.readouterr().out
    assert "[float16] broken\nERROR: broken, float16, on the CPU: IndexError" in out
    assert "float64   1 of 2 agree" in out


def test_only_chooses_by_dtype_and_name(capsys):
    assert main(["check", "--device", "cpu", "--only", "[float16] scatter m"]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "[float16] scatter max, one crowded group",
        "[float16] scatter mean",
        "[float16] scatter max",
        "[float16] scatter min",
        "float16   4 of 4 agree",
    ]
    assert main(["check", "--device", "cpu", "--only", "nothing"]) == 2
    assert "no case matches" in capsys.readouterr().err


@pytest.mark.full
def test_resumes_in_a_new_process_after_a_fault_that_stays(capfd, monkeypatch):
    def stopped(_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(_check, "_synchronize", stopped)  # which a new process does not inherit
    assert main(["check", "--device", "cpu", "--only", "scatter min"]) == 1
    out = capfd.readouterr().out
    assert (
        out.count("ERROR: scatter min, float16, one thread: RuntimeError: CUDA error")
        == out.count("ERROR")
        == 1
    )
    assert "float16   0 of 1 agree" in out and out.count("1 of 1 agree") == 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_wide_tiles_are_repeated_on_enough_rows_to_fill_an_h100(dtype):
    found = {(tuple(case.inputs[0].shape), case.runs) for case in stress_cases(dtype, 132)}
    assert found == {((101_376, 64), 20), ((101_376, 128), 20), ((3168, 256), 20)}
