"""`Voxelization` on a grid of the size that LiDAR detectors use."""

import pickle

import numpy as np
import torch

import points_kernels as pk


def test_a_detectors_grid_keeps_every_point_in_range(device):
    points = (torch.rand(3000, 3) * torch.tensor([104, 104, 11]) - torch.tensor([52, 52, 3])).double()
    low, size = np.array([-51.2, -51.2, -2]), np.array([0.1, 0.1, 0.2])
    cells = np.floor((points.numpy() - low) / size)
    inside = ((cells >= 0) & (cells < [1024, 1024, 30])).all(1)
    layer = pickle.loads(pickle.dumps(pk.nn.Voxelization(size, [*low, 51.2, 51.2, 4], 5)))
    _, coords, counts = layer(points.to(device))
    assert counts.sum() == inside.sum()
    assert sorted(coords.flip(1).tolist()) == np.unique(cells[inside], axis=0).tolist()
