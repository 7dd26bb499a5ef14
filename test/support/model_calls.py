"""The small models that rows of the op table call."""

import torch
from torch import rand

import points_kernels as pk
from points_kernels import sparse
from points_kernels.models import PointNet2Segmenter
from points_kernels.sparse import SparseTensor
from support.call_parts import floats, with_parameters
from support.routes import mlps_by_tile


def pointnet2():
    return PointNet2Segmenter(1, 2, npoints=[3], radii=[0.7], channels=[4], nsample=3)


def abstraction(training, by_tile=False):
    layer, xyz = pk.nn.SetAbstraction(2, 2, [0.7], [3], [[3, 2]]).train(training), rand(2, 5, 3)

    def run(features):
        with torch.set_grad_enabled(training), mlps_by_tile(by_tile):
            return layer.to(features.dtype)(xyz, features)[1]

    return run, rand(2, 2, 5)


def on_fixed_points(model, *points):
    """Positions that need a gradient would turn off the fused path."""
    return with_parameters(model, floats(2, 1, 6), wrap=lambda features: (*points, features))


def there_and_back(points, feats, size, origin):
    x, _ = SparseTensor.from_points(points, feats, size, origin=origin)
    return sparse.devoxelize(x, points, size, origin=origin)


def fused_block():
    return sparse.Sequential(
        sparse.Conv3d(2, 2, (3, 1, 1)), sparse.BatchNorm(2), sparse.ReLU(), sparse.Conv3d(2, 1, (1, 2, 1))
    )
