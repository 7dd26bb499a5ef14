"""What only hardware can show."""

import re
import subprocess
import sys
import warnings

import pytest
import torch

import points_kernels as pk
from emulator import short_names
from points_kernels.cli import main
from points_kernels.sparse import Conv3d, SparseTensor
from support.clouds import voxel_coords
from support.hardware import real_gpu
from support.native_build import ROOT
from support.toolkit import KERNEL_LIBRARY

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def test_check_passes_on_every_gpu_while_the_first_is_current():
    for index in range(torch.cuda.device_count()):
        assert main(["check", "--device", f"cuda:{index}", "--quick"]) == 0
        assert torch.cuda.current_device() == 0


def test_the_sanitizers_cases_launch_every_kernel_that_this_gpu_uses():
    symbols = subprocess.check_output(
        ["nm", "--demangle", "--format=just-symbols", KERNEL_LIBRARY], text=True
    )
    built = set(
        short_names(
            "\n".join(re.findall(r"^(?:void )?pk::gpu::(?:\(anon.*?::)?\w+_kernel[<(].*", symbols, re.M))
        )
    )
    with real_gpu() as gpu:
        assert main(["check", "--device", "cuda", "--quick"]) == 0
    tensor_cores = torch.cuda.get_device_capability() >= (8, 0)
    unused = r"Tiling<(Half|BFloat16), .*, false> >" if tensor_cores else r"Tiling<.*, true> >"
    assert {name for name in built if not re.search(unused, name)} == {each.kernel for each in gpu.launches}


def test_a_device_assert_names_its_cause_and_is_never_called_out_of_memory():
    """It stops the GPU for its process, so it gets one of its own."""
    script = """
import torch, points_kernels as pk
x, idx = torch.rand(6, 3, device="cuda"), torch.tensor([0, 6], device="cuda")
pk.gather_operation(x, idx)
for call in (torch.cuda.synchronize, lambda: pk.knn(x, x, 2**27), lambda: pk.voxelize(x, 0.1)):
    try:
        call()
    except RuntimeError as error:
        print("raised:", str(error).splitlines()[0])
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "an index must be -1 or one of the rows" in result.stdout + result.stderr
    raised = re.findall("^raised: (.*)", result.stdout, re.MULTILINE)
    assert raised == [f"{op}CUDA error: device-side assert triggered" for op in ("", "knn: ", "voxelize: ")]


@pytest.fixture
def sync_debug_mode():
    yield torch.cuda.set_sync_debug_mode
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_torchs_sync_debug_mode_sees_our_syncs(sync_debug_mode, capfd):
    xyz = torch.rand(500, 3, device="cuda")
    sync_debug_mode("error")
    pk.knn(xyz, xyz, 3)
    with pytest.raises(RuntimeError, match="voxelize: called a synchronizing CUDA operation"):
        pk.voxelize(xyz, 0.1)
    capfd.readouterr()
    sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pk.voxelize(xyz, 0.1)
    reported = "".join(str(each.message) for each in caught) + capfd.readouterr().err
    assert reported.count("called a synchronizing CUDA operation") == 2  # the box, and the number of voxels


def test_record_stream_keeps_a_prefetched_tensor_whole():
    conv, coords, feats = (
        Conv3d(8, 8).cuda(),
        voxel_coords(5000, 20).cuda(),
        torch.randn(5000, 8, device="cuda"),
    )
    side, main_stream = torch.cuda.Stream(), torch.cuda.current_stream()
    with torch.no_grad():
        expected = conv(SparseTensor(feats, coords)).feats
        side.wait_stream(main_stream)
        with torch.cuda.stream(side):
            x = SparseTensor(feats.clone(), coords)
            conv(x)
        main_stream.wait_stream(side)
        x.record_stream(main_stream)
        torch.cuda._sleep(200_000_000)  # so that the next lines run on the side stream before this layer does
        actual = conv(x).feats
        del x
        with torch.cuda.stream(side):
            overwritten = [
                torch.zeros(size, device="cuda") for size in (128, 5000, 40_000) for _ in range(50)
            ]
    assert torch.equal(actual, expected) and len(overwritten) == 150


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_training_step_on_built_maps_replays_in_a_cuda_graph(dtype):
    net = torch.nn.Sequential(Conv3d(64, 128), Conv3d(128, 64, 2, 2)).cuda()
    feats = torch.randn(20_000, 64, device="cuda", dtype=dtype, requires_grad=True)
    x = SparseTensor(feats, voxel_coords(20_000, 30).cuda())

    def step():
        out = net(x).feats
        return out.detach(), torch.autograd.grad(out, [feats, *net.parameters()], out.detach())

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        captured = step()
    feats.detach().normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)


@pytest.mark.parametrize("points", [500, 100_000])
def test_fixed_size_ops_replay_in_a_cuda_graph(points):
    xyz, conv = torch.rand(points, 3, device="cuda"), Conv3d(3, 8).cuda()
    sites = SparseTensor(xyz[:64], voxel_coords(64).cuda())

    @torch.no_grad()
    def step():
        centres = pk.gather_operation(xyz, pk.furthest_point_sample(xyz, 64))
        balls = pk.ball_query(0.2, 8, xyz, centres).idx
        return balls, pk.knn_interpolate(xyz, xyz, centres), conv(sites.with_feats(centres)).feats

    step()  # builds the kernel map, which syncs
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    xyz.copy_(torch.rand_like(xyz))
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)
