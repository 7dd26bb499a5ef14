"""Which GPUs a build is for, and the driver that runs it."""

import os
import runpy
import sys

import pytest
import torch

from support.native_build import ROOT, driver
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


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A tree of one source and its header, with names that ninja and the shell both need escaped."""
    monkeypatch.setattr(driver, "ROOT", tmp_path)
    driver.write_if_changed("my files/answer.h", "constexpr int kAnswer = 1;")
    source = driver.write_if_changed(
        "my files/a.cpp", '#include "answer.h"\nint answer() { return kAnswer; }'
    )
    return [driver.compile_step(["g++", "-DUNUSED=$1"], source, "build/a b.o")]


def test_the_driver_rebuilds_only_after_a_change_and_reports_errors(checkout, tmp_path):
    def built_at():
        driver.build("build", checkout, quiet=True)
        return (tmp_path / "build/a b.o").stat().st_mtime_ns

    first = built_at()
    assert built_at() == first
    header = tmp_path / driver.write_if_changed("my files/answer.h", "#error the header changed")
    os.utime(header, ns=(first + 10**9,) * 2)
    with pytest.raises(driver.BuildError, match=r"(?s)build did not build.*the header changed"):
        built_at()


def test_a_missing_ninja_is_named(checkout, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(driver.BuildError, match="pip install ninja"):
        driver.build("build", checkout)
