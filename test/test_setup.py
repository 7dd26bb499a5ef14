"""Which processors and GPUs a build is for, and the driver that runs it."""

import os
import platform
import re
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from points_kernels import _C
from support.native_build import ROOT, driver
from support.toolkit import package

pytestmark = pytest.mark.linux

KNOWN = ["sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]
ALL = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "compute_90", "sm_100", "sm_120"]


def load_setup():
    package("setuptools")
    return SimpleNamespace(**runpy.run_path(str(ROOT / "setup.py")))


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
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    if setting is not None:
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", setting)
    assert load_setup().choose_architectures(KNOWN) == expected


@pytest.mark.skipif("POINTS_KERNELS_CPU_ISA" in os.environ, reason="the kernels' own choice is capped")
def test_a_build_is_for_the_instruction_set_that_the_kernels_choose_here(monkeypatch):
    monkeypatch.delenv("POINTS_KERNELS_BUILD_ISA", raising=False)
    assert load_setup().choose_isa(["g++"]) == _C.build_info()["cpu_isa"]


def test_a_misspelt_instruction_set_stops_the_build(monkeypatch):
    monkeypatch.setenv("POINTS_KERNELS_BUILD_ISA", "avx")
    with pytest.raises(SystemExit, match="must be all, baseline, avx2 or avx512; got avx"):
        load_setup().choose_isa(["g++"])


ISA_PROBE = """
#include <iostream>
#include "isa.h"
int main() { std::cout << pk::active_isa_name() << " " << pk::runs_fallback_kernels(); }
"""


@pytest.mark.full
@pytest.mark.skipif(platform.machine() != "x86_64", reason="there is one instruction set")
@pytest.mark.parametrize("isa", ["all", "avx512", "avx2", "baseline"])
def test_a_build_chooses_only_kernels_that_it_has_and_the_processor_runs(isa, tmp_path):
    """The cap stands in for a lesser processor."""
    steps = load_setup().cpu_steps(["g++", "-std=c++20", "-Iinclude", "-Icpu/runtime"], isa)
    built = {Path(step.inputs[0]).stem.rpartition("_")[0] for step in steps}
    (chooser,) = (step for step in steps if step.inputs == ["cpu/runtime/isa.cpp"])
    (tmp_path / "probe.cpp").write_text(ISA_PROBE)
    compiler = chooser.command[: chooser.command.index("-MD")]
    subprocess.run(
        [*compiler, *chooser.inputs, tmp_path / "probe.cpp", "-o", tmp_path / "probe"], cwd=ROOT, check=True
    )
    sets = ["baseline", "avx2", "avx512"]
    widest = sets.index(load_setup().widest_isa(["g++"]))
    for cap in sets:
        output = subprocess.check_output(tmp_path / "probe", env={"POINTS_KERNELS_CPU_ISA": cap}, text=True)
        usable = [each for each in sets[: min(widest, sets.index(cap)) + 1] if each in built]
        assert output.split() == [usable[-1], str(int(isa not in ("all", usable[-1])))]


def test_no_flag_of_the_users_widens_the_portable_code(monkeypatch):
    monkeypatch.setenv("FORCE_ONLY_CPU", "1")
    monkeypatch.setenv("FORCE_CUDA", "0")
    monkeypatch.setenv("CXX", "g++ -march=native")
    monkeypatch.setenv("CFLAGS", "-mavx2 -mfma -msse4.2 -mcpu=native")
    monkeypatch.setenv("CXXFLAGS", "-march=skylake-avx512 -mtune=generic -mbmi2")
    steps = load_setup().build_steps(Path("torch"))
    assert {word for step in steps for word in step.command if word.startswith("-m")} == {"-mtune=generic"}


def fake_nvcc(folder, release):
    script = f'#!/bin/sh\n[ "$1" = --version ] && echo "release {release}, V{release}.89" || echo sm_90\n'
    (folder / "nvcc").write_text(script)
    (folder / "nvcc").chmod(0o755)
    return str(folder / "nvcc")


def test_an_nvcc_without_cxx20_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"nvcc is release 11\.8.*FORCE_ONLY_CPU=1"):
        load_setup().Cuda(fake_nvcc(tmp_path, "11.8"))


@pytest.mark.parametrize(("cxx", "flags"), [("env g++ -g", ["-ccbin", "g++"]), ("", [])])
def test_nvcc_gets_the_compiler_without_its_launcher(tmp_path, monkeypatch, cxx, flags):
    monkeypatch.setenv("CXX", cxx)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    command = load_setup().Cuda(fake_nvcc(tmp_path, "12.0")).steps(Path("torch"))[0].command
    assert command[command.index("-gencode=arch=compute_90,code=sm_90") + 1 : command.index("-MD")] == flags


@pytest.mark.parametrize(("version", "is_used"), [("2.10.0+cpu", True), ("3.0.0a0", True), ("2.9.1", False)])
def test_an_isolated_build_uses_the_installed_torch_if_that_is_new_enough(
    version, is_used, tmp_path, monkeypatch
):
    setup = load_setup()
    (tmp_path / f"torch-{version}.dist-info").mkdir()
    (tmp_path / f"torch-{version}.dist-info/METADATA").write_text(f"Name: torch\nVersion: {version}\n")
    with monkeypatch.context() as isolated:
        isolated.setattr(sys, "path", [])
        isolated.setattr(sysconfig, "get_paths", lambda: {"platlib": str(tmp_path)})
        assert setup.find_torch() == (tmp_path / "torch" if is_used else None)


def test_every_python_that_gets_a_wheel_is_tested_and_in_the_manual():
    (pythons,) = re.findall(r"python: \[(.*)\]", (ROOT / ".github/workflows/release.yml").read_text())
    assert f"python: [{pythons}]" in (ROOT / ".github/workflows/test.yml").read_text()
    oldest, *_, newest = re.findall(r"[\d.]+", pythons)
    assert f"Python {oldest} to {newest}" in " ".join((ROOT / "docs/install.md").read_text().split())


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
