"""Instruction sets and threads."""

import pytest
import torch

import points_kernels as pk
from points_kernels.sparse import Conv3d, SparseTensor
from support.clouds import KINDS
from support.scripts import run_script

IMPORT_WITH_CAP = """
import os, sys
os.environ["POINTS_KERNELS_CPU_ISA"] = sys.argv[1]
from points_kernels import _C
print(_C.build_info()["cpu_isa"])
"""


@pytest.fixture
def import_with_cap(tmp_path):
    (tmp_path / "capped.py").write_text(IMPORT_WITH_CAP)
    return lambda isa: run_script(tmp_path / "capped.py", isa)


def test_the_instruction_set_can_be_capped(import_with_cap):
    assert import_with_cap("baseline").stdout == "baseline\n"


def test_a_misspelt_instruction_set_fails_the_import(import_with_cap):
    assert (
        "POINTS_KERNELS_CPU_ISA: expected baseline, avx2 or avx512, got sse9"
        in import_with_cap("sse9").stderr
    )


@pytest.mark.cpu_kernels
def test_results_do_not_depend_on_the_thread_count():
    xyz, feats = KINDS["lattice"](70_000), torch.randn(70_000, 5, requires_grad=True)
    conv = Conv3d(5, 20)

    def run(threads):
        torch.set_num_threads(threads)
        near = pk.knn(xyz, xyz, 3)
        x, _ = SparseTensor.from_points(xyz, pk.three_interpolate(feats, *near), 0.13)
        out = conv(x).feats
        grads = torch.autograd.grad(out, (feats, conv.weight), out.detach())
        return pk.furthest_point_sample(xyz, 300), pk.ball_query(0.1, 4, xyz, xyz), near, x.coords, out, grads

    before = torch.get_num_threads()
    try:
        torch.testing.assert_close(run(1), run(3), rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)
