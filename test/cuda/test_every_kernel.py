"""`check`, with the emulator in the GPU's place."""

from contextlib import contextmanager
from functools import partial

import torch

from emulator import all_kernels, emulated
from points_kernels.cli import _check, _check_cases, main


def test_check_passes_and_launches_every_kernel_variant(capsys):
    launched = set()

    @contextmanager
    def recorded(**options):
        with emulated(**options) as gpu:
            yield
        assert gpu.launches
        launched.update(launch.kernel for launch in gpu.launches)

    settings = {"sm_90": recorded, "sm_75": partial(recorded, order="descending", architecture=75)}
    status = _check.compare(_check.Subject(torch.device("cpu"), 2, settings))
    assert status == 0, capsys.readouterr().out
    assert all_kernels() - launched == set()


def test_check_runs_without_a_gpu(capsys):
    assert main(["check", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.count("agree") == 4


def test_check_reports_a_mismatch(capsys, monkeypatch):
    drifting = _check_cases.Case("drifting", lambda x: x + torch.rand(()), (torch.ones(3),))
    monkeypatch.setattr(_check, "cases", lambda *_: [drifting])
    assert main(["check", "--device", "cpu"]) == 1
    assert "MISMATCH: drifting, float32, one thread: result 0" in capsys.readouterr().out
