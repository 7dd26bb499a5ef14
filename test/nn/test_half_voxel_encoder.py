"""A detector's voxel encoder under autocast: a linear layer, a norm and a dynamic scatter."""

import pytest
import torch
from torch import nn

from points_kernels.nn import DynamicScatter, SyncBatchNorm, Voxelization
from support.clouds import assert_equal, assert_rounded
from support.training import assert_trains

HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("average", [True, False], ids=["mean", "max"])
@pytest.mark.parametrize("half", HALVES, ids=str)
def test_a_half_voxel_encoder_runs_through_norm_and_scatter(device, half, average):
    grid, points = ([1, 1, 2], [0, 0, 0, 3, 3, 4]), torch.rand(120, 4) * 4 - 0.25
    encoder = nn.Sequential(nn.Linear(4, 8, bias=False), SyncBatchNorm(8), nn.ReLU()).to(device)
    coors = nn.functional.pad(Voxelization(*grid, -1)(points.to(device)), (1, 0))
    inside = (coors.cpu() >= 0).all(1)
    cells, inverse = coors.cpu()[inside].unique(dim=0, return_inverse=True)

    def loss():
        with torch.autocast(device.type, half):
            feats = encoder(points.to(device))
            voxels, voxel_coors = DynamicScatter(*grid, average)(feats, coors)
        rows, reduce = feats.cpu().double()[inside], torch.mean if average else torch.amax
        assert_equal(voxel_coors, cells)
        assert_rounded(voxels, torch.stack([reduce(rows[inverse == v], 0) for v in range(len(cells))]), half)
        return voxels.float().square().mean()

    assert_trains(encoder, loss)
