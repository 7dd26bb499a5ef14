"""A kernel and the emulator could share one misreading of the hardware. CuTe is a second reading."""

import subprocess
from pathlib import Path

import pytest

from support.toolkit import packaged_file, program, require


@pytest.mark.full
def test_mma_and_ldmatrix_layouts_equal_cutes(tmp_path):
    header = require(packaged_file("nvidia-cutlass", "include/cute/layout.hpp"), "nvidia-cutlass")
    source, check = Path(__file__).with_name("fragments_check.cpp"), tmp_path / "check"
    subprocess.run([program("nvcc"), "-std=c++17", f"-I{header.parents[1]}", source, "-o", check], check=True)
    mma_items, ldmatrix_bits = 2 * (16 * 16 + 16 * 8 + 16 * 8) + (16 * 8 + 8 * 8 + 16 * 8), 2 * 32 * 128
    assert subprocess.check_output([check], text=True) == f"{mma_items + ldmatrix_bits} 0\n"
