"""Which GPUs a build is for."""

import runpy

import pytest
import torch

from support.native_build import ROOT
from support.toolkit import package

KNOWN = ["sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]
ALL = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "compute_90", "sm_100", "sm_120"]


@pytest.mark.parametrize(
    ("gpus", "setting", "expected"),
    [
        ([(9, 0)], None, ["sm_90", "compute_90"]),
        ([(9, 0)], "", ["sm_90", "compute_90"]),
        ([(12, 0), (8, 6), (8, 6), (7, 0)], None, ["sm_86", "sm_120", "compute_120"]),
        ([], None, ALL),
        ([(7, 0)], None, ALL),
        ([(8, 6), (12, 1)], None, ALL),  # nvcc does not know the second
        ([(9, 0)], "all", ALL),
        ([(9, 0)], "7.5;8.6+PTX", ["sm_75", "sm_86", "compute_86"]),
    ],
)
def test_a_build_serves_the_gpus_in_sight_unless_told_otherwise(monkeypatch, gpus, setting, expected):
    package("setuptools")
    choose_architectures = runpy.run_path(str(ROOT / "setup.py"))["choose_architectures"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    if setting is not None:
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", setting)
    assert choose_architectures(KNOWN) == expected
