"""Autocast changes nothing in the point layers: neither their distances nor the features that they move."""

import pytest
import torch
from torch.testing import assert_close

from points_kernels.compat import pointops, pyg_lib, pytorch3d, torch_cluster
from points_kernels.compat.pointnet2_ops import pointnet2_utils
from support.point_layer_calls import SAMPLES
from support.recording import values_and_gradients


@pytest.mark.parametrize("name", SAMPLES)
def test_features(device, name):
    function, *inputs = SAMPLES[name]()
    inputs = [
        t.to(device, torch.float32).requires_grad_() if t.is_floating_point() else t.to(device)
        for t in inputs
    ]
    with torch.autocast(device.type, torch.bfloat16):
        actual = values_and_gradients(function, inputs)
    assert_close(actual, values_and_gradients(function, inputs))


def test_searches_far_from_the_origin(device):
    xyz, ends = 100 + torch.rand(30, 3, device=device), torch.tensor([30], device=device)

    def searches():
        return [
            pointnet2_utils.furthest_point_sample(xyz[None], 9),
            pointnet2_utils.three_nn(xyz[None], xyz[None]),
            pointops.ball_query(4, 0.5, 0.1, xyz, ends),
            torch_cluster.knn(xyz, xyz, 3, cosine=True),
            torch_cluster.grid_cluster(xyz, torch.full_like(xyz[0], 0.1)),
            pyg_lib.ops.radius(xyz, xyz, 0.3),
            pytorch3d.knn_points_idx(xyz[None], xyz[None], ends, ends, 1, 3, -1),
        ]

    with torch.autocast(device.type, torch.bfloat16):
        actual = searches()
    assert_close(actual, searches(), rtol=0, atol=0)
