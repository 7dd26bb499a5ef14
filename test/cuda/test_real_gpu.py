"""What only hardware can show."""

import pytest
import torch

import points_kernels as pk
from clouds import voxel_coords
from points_kernels.cli import main
from points_kernels.sparse import Conv3d, SparseTensor

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_check_passes_on_every_gpu_while_the_first_is_current():
    for index in range(torch.cuda.device_count()):
        assert main(["check", "--device", f"cuda:{index}"]) == 0
        assert torch.cuda.current_device() == 0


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
