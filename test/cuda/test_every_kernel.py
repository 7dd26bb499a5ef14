"""`check`, with the emulator in the GPU's place."""

from contextlib import contextmanager
from functools import partial

import torch

from emulator import all_kernels, emulated
from points_kernels.cli import _check


def test_check_passes_and_launches_every_kernel_variant(capsys):
    launched = set()

    @contextmanager
    def recorded(**options):
        with emulated(**options) as gpu:
            yield
        assert gpu.launches
        launched.update(launch.kernel for launch in gpu.launches)

    settings = {"sm_90": recorded, "sm_75": partial(recorded, order="descending", architecture=75)}
    status = _check.compare(_check.Subject(torch.device("cpu"), 2, settings), quick=True)
    assert status == 0, capsys.readouterr().out
    assert all_kernels() - launched == set()
