"""A data set for worker processes. Spawned ones can import this, but not a test file."""

import torch

import points_kernels as pk
from points_kernels import sparse
from points_kernels.sparse import SparseTensor


class Scans:
    """Holds layers, and calls the ops on clouds large enough to be shared among threads."""

    def __init__(self):
        self.voxelization, self.pool = pk.nn.Voxelization(0.25, [0, 0, 0, 1, 1, 1], 3), sparse.MaxPool3d(2)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        points = torch.rand(40_000, 3, generator=torch.Generator().manual_seed(index))
        centres = pk.gather_operation(points, pk.furthest_point_sample(points, 500))
        return {
            "x": self.pool(SparseTensor.from_points(points, points, 0.05)[0]),
            "hits": pk.radius_search(points, centres, 0.1).idx,
            "carried": pk.knn_interpolate(centres, centres, points),
            "clusters": len(pk.region_grow(points, torch.zeros(40_000).long(), radius=0.03)),
            "pillars": self.voxelization(points),
        }
