"""The kernel library, with none of the package's Python."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import points_kernels as pk
from support.native_build import ROOT
from support.toolkit import KERNEL_LIBRARY, require

EXAMPLE = ROOT / "examples" / "cpp"

WITHOUT_THE_PACKAGE = """
import ctypes, sys, torch
define_ops = ctypes.CDLL(sys.argv[1])._ZN14points_kernels10define_opsEv
define_ops(), define_ops()
codes = torch.ops.points_kernels.curve_codes(torch.tensor([[0, 0, 1], [1, 1, 0]]), False, 21)
assert codes.tolist() == [1, 6] and "points_kernels" not in sys.modules
for schema in torch._C._jit_get_all_schemas():
    if schema.name.startswith("points_kernels::"):
        print(schema)
"""


def output_of(*command):
    return subprocess.check_output(list(map(str, command)), text=True)


@pytest.mark.linux
def test_the_library_declares_every_op_as_python_does():
    declared = output_of(sys.executable, "-c", WITHOUT_THE_PACKAGE, KERNEL_LIBRARY).splitlines()
    ours = [str(each) for each in torch._C._jit_get_all_schemas() if each.name.startswith("points_kernels::")]
    assert sorted(declared) == sorted(ours)


@pytest.mark.linux
def test_the_library_needs_no_python():
    needed = output_of("nm", "--dynamic", "--undefined-only", "--format=just-symbols", KERNEL_LIBRARY).split()
    assert needed and [name for name in needed if name.startswith(("Py", "_Py"))] == []


@pytest.mark.slow
def test_the_example_gives_eager_modes_logits(tmp_path):
    cmake = require(shutil.which("cmake"), "cmake")
    example = runpy.run_path(str(EXAMPLE / "package.py"))
    model = example["Segmenter"]().eval()
    example["package"](model, str(tmp_path / "unet.pt2"))

    prefixes = f"{torch.utils.cmake_prefix_path};{Path(pk.__file__).parent}"
    output_of(cmake, "-S", EXAMPLE, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefixes}")
    output_of(cmake, "--build", tmp_path)
    program = tmp_path / "segment"
    linked = [line.split()[0] for line in output_of("ldd", program).splitlines()]
    assert "libpoints_kernels.so" in linked and not any("python" in Path(name).name for name in linked)

    street = pk.io.street_scene()
    points = torch.cat([street.xyz, street.intensity[:, None]], dim=1).float()
    points.numpy().tofile(tmp_path / "sweep.bin")
    output_of(program, tmp_path / "unet.pt2", tmp_path / "sweep.bin", tmp_path / "logits.bin")
    logits = torch.from_numpy(np.fromfile(tmp_path / "logits.bin", np.float32)).view(len(points), -1)
    with torch.no_grad():
        torch.testing.assert_close(logits, model(points))
