"""Instruction sets, threads, and a GPU that the build cannot use."""

import pytest
import torch

import points_kernels as pk
from points_kernels import _C
from points_kernels.cli import _device, main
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


@pytest.fixture
def gpu_that_fails(monkeypatch):
    """torch finds a GPU, and our first kernel raises the given error of CUDA's."""

    def arrange(error):
        def launch(index):
            raise RuntimeError(f"furthest_point_sample: CUDA error: {error}")

        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(_C, "build_info", lambda: {"cuda_architectures": ["sm_90"]})
        monkeypatch.setattr(_device, "_launch_a_kernel", launch)

    return arrange


@pytest.mark.parametrize("error", ["CUDA driver version is insufficient", "no kernel image is available"])
def test_commands_use_the_cpu_and_say_why_if_the_build_does_not_suit_the_gpu(error, gpu_that_fails, capsys):
    gpu_that_fails(error)
    assert _device.choose_device(None) == torch.device("cpu") and error in capsys.readouterr().err
    assert main(["check", "--device", "cuda"]) == 2 and error in capsys.readouterr().err


def test_any_other_fault_of_the_gpu_is_not_hidden(gpu_that_fails):
    gpu_that_fails("an illegal memory access was encountered")
    assert _device.choose_device(None) == torch.device("cuda")
