"""One small call of each op and layer, for the tests that cut across them all.

An entry makes `(function, *tensors)`. The function's first result depends on the float tensors.
"""

from functools import partial

import torch
from torch import nn
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode

import points_kernels as pk
from points_kernels import sparse
from points_kernels.compat import torch_points_kernels as tpk
from points_kernels.compat import torchsparse, torchsparse_legacy
from points_kernels.compat.spconv import pytorch as spconv
from points_kernels.compat.torch_points_kernels.chamfer_dist import ChamferFunction
from points_kernels.compat.torch_points_kernels.cubic_feature_sampling import CubicFeatureSamplingFunction
from points_kernels.compat.torch_points_kernels.gridding import GriddingFunction
from points_kernels.models import PointNet2Segmenter, SparseUNet
from points_kernels.sparse import SparseTensor, conv3d, conv_transpose3d
from support.clouds import batch_of, voxel_coords


def through(conv, feats, coords, weight, bias, **options):
    return conv(SparseTensor(feats, coords, 2), weight, bias, **options).feats


def indices(*shape):
    return torch.randint(-1, 5, shape)


rand, IDS = torch.rand, batch_of([4, 0, 5])
SEARCHES = {
    "fps dense": lambda: (partial(pk.furthest_point_sample, npoint=4), rand(2, 9, 3)),
    "fps packed": lambda: (
        lambda x, b: pk.furthest_point_sample(x, 2, batch=b, batch_size=3),
        rand(9, 3),
        IDS,
    ),
    "fps ratio": lambda: (lambda x, b: pk.furthest_point_sample(x, ratio=0.5, batch=b), rand(9, 3), IDS),
    "knn": lambda: (lambda x, y, b: pk.knn(x, y, 3, batch_x=b, batch_y=b), rand(9, 3), rand(9, 3), IDS),
    "ball_query": lambda: (partial(pk.ball_query, 0.6, 3), rand(2, 9, 3), rand(2, 4, 3)),
    "three_nn": lambda: (pk.three_nn, rand(2, 9, 3), rand(2, 4, 3)),
    "voxelize": lambda: (partial(pk.voxelize, voxel_size=0.5), rand(9, 3)),
}
MOVES = {
    "gather dense": lambda: (pk.gather_operation, rand(2, 3, 5), indices(2, 4)),
    "gather packed": lambda: (pk.gather_operation, rand(5, 3), indices(4)),
    "group dense": lambda: (pk.grouping_operation, rand(2, 2, 5), indices(2, 3, 2)),
    "group packed": lambda: (pk.grouping_operation, rand(5, 3), indices(4, 2)),
    "interpolate dense": lambda: (pk.three_interpolate, rand(2, 2, 5), indices(2, 2, 3), rand(2, 2, 3)),
    "interpolate packed": lambda: (pk.three_interpolate, rand(5, 3), indices(4, 3), rand(4, 3)),
    "knn_interpolate": lambda: (pk.knn_interpolate, rand(5, 2), indices(5, 3), indices(4, 3)),
    **{
        f"scatter {reduce}": lambda reduce=reduce: (
            partial(pk.scatter, size=5, reduce=reduce),
            rand(9, 2),
            indices(9),
        )
        for reduce in ("sum", "mean", "max", "min")
    },
}
CONVOLUTIONS = {
    name: lambda conv=conv, options=options: (
        partial(through, conv, **options),
        rand(6, 2),
        voxel_coords(6, 2),
        rand(2, 1, 2, 2 // options.get("groups", 1), 2),
        rand(2),
    )
    for name, conv, options in [
        ("conv", conv3d, {}),
        ("strided conv", conv3d, {"stride": 2}),
        ("expanding depthwise conv", conv3d, {"expand": True, "groups": 2}),
        ("generative conv", conv_transpose3d, {"stride": 2, "generative": True}),
    ]
}


def on_voxels(layer):
    """Runs `layer` where even the number of rows is unknown to tracing."""

    def run(points, feats):
        out = layer(SparseTensor.from_points(points, feats, 0.3, TWELVE_IDS)[0])
        return out.feats if isinstance(out, SparseTensor) else out

    return run, torch.rand(12, 3), floats(12, 2)


def floats(*shape):
    return torch.rand(shape, dtype=torch.float64, requires_grad=True)


TWELVE_IDS, GRID = batch_of([5, 0, 7]), (0.5, [0, 0, 0, 1, 1, 1])
SMOOTH = {
    "chamfer dense": lambda: (pk.chamfer_dist, floats(2, 5, 3), floats(2, 4, 3)),
    "chamfer packed": lambda: (
        partial(pk.chamfer_dist, batch1=TWELVE_IDS, batch2=TWELVE_IDS),
        floats(12, 3),
        floats(12, 3),
    ),
    "gridding": lambda: (partial(pk.gridding, scale=2), floats(2, 4, 3)),
    "cubic sampling": lambda: (pk.cubic_feature_sampling, floats(2, 3, 3), floats(2, 1, 2, 2, 2)),
    "max pool": lambda: on_voxels(sparse.MaxPool3d(2)),
    "average pool": lambda: on_voxels(sparse.AvgPool3d(3, 2)),
    "global pool": lambda: on_voxels(sparse.global_pool),
    "batch norm": lambda: on_voxels(sparse.BatchNorm(2)),
    "group norm": lambda: on_voxels(sparse.GroupNorm(1, 2)),
    "instance norm": lambda: on_voxels(sparse.InstanceNorm(2, track_running_stats=True)),
    "layer norm": lambda: on_voxels(sparse.LayerNorm(2)),
    "linear": lambda: on_voxels(torch.nn.Sequential(sparse.Linear(2, 3), sparse.Tanh())),
    "union, prune": lambda: on_voxels(lambda x: sparse.union(x, sparse.prune(x, x.coords[:, 1] > 1))),
    "to_dense": lambda: on_voxels(partial(sparse.to_dense, shape=4)),
    "devoxelize": lambda: on_voxels(partial(sparse.devoxelize, points=torch.rand(5, 3), voxel_size=0.3)),
    "dynamic scatter": lambda: (pk.nn.DynamicScatter(*GRID, False), floats(12, 2), torch.randint(2, (12, 4))),
    "voxelization": lambda: (pk.nn.Voxelization(*GRID, 2, 4), floats(12, 4)),
    "sync batch norm": lambda: (pk.nn.SyncBatchNorm(2), floats(3, 2, 4)),
}


def with_parameters(layer, *inputs, wrap=lambda *inputs: inputs, unwrap=lambda out: out):
    """A call of `layer` whose last tensor is all of its parameters, joined."""
    shapes = {name: parameter.shape for name, parameter in layer.double().named_parameters()}
    sizes = [shape.numel() for shape in shapes.values()]

    def run(*tensors):
        parts = zip(shapes.items(), tensors[-1].split(sizes), strict=True)
        state = {name: part.view(shape) for (name, shape), part in parts}
        return unwrap(functional_call(layer, state, wrap(*tensors[:-1])))

    return run, *inputs, torch.randn(sum(sizes), dtype=torch.float64)


def untracked(model):
    """As with torch's own norms, a transform refuses to update statistics that it was not given."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d):
            norm.track_running_stats = False
            norm.running_mean = norm.running_var = norm.num_batches_tracked = None
    return model


def features_of(out):
    return out.features if isinstance(out, spconv.SparseConvTensor) else getattr(out, "feats", out)


def on_sites(layer):
    """Every call shares one set of sites, and so its kernel maps."""
    x = SparseTensor(floats(9, 2), voxel_coords(9, 3))
    return with_parameters(layer, x.feats, wrap=lambda feats: (x.with_feats(feats),), unwrap=features_of)


def on_spconv(*layers):
    coords = voxel_coords(9, 3) + torch.tensor([0, 3, 2, 4], dtype=torch.int32)
    return with_parameters(
        spconv.SparseSequential(*layers),
        floats(9, 2),
        wrap=lambda feats: (spconv.SparseConvTensor(feats, coords, [4, 4, 4], 2),),
        unwrap=features_of,
    )


def on_torchsparse(ts, *layers):
    coords = voxel_coords(9, 3) + torch.tensor([0, 3, 2, 4], dtype=torch.int32)
    coords = coords if ts is torchsparse else coords.roll(-1, 1)
    return with_parameters(
        untracked(nn.Sequential(*layers)),
        floats(9, 2),
        wrap=lambda feats: (ts.SparseTensor(feats, coords),),
        unwrap=features_of,
    )


def down_and_up(ts):
    down, up = (ts.nn.Conv3d(2, 2, 2, 2, transposed=transposed) for transposed in (False, True))
    return on_torchsparse(ts, down, ts.nn.BatchNorm(2), ts.nn.LeakyReLU(), up, ts.nn.Conv3d(2, 1, 1))


def pointnet2():
    return PointNet2Segmenter(1, 2, npoints=[3], radii=[0.7], channels=[4], nsample=3)


def on_fixed_points(model, *points):
    """For layers that give some positions no gradient."""
    return with_parameters(model, floats(2, 1, 6), wrap=lambda features: (*points, features))


def fused_block():
    return sparse.Sequential(
        sparse.Conv3d(2, 2, (3, 1, 1)), sparse.BatchNorm(2), sparse.ReLU(), sparse.Conv3d(2, 1, (1, 2, 1))
    )


LAYERS = {
    "Conv3d": lambda: on_sites(sparse.Conv3d(2, 2, (3, 1, 1))),
    "ConvTranspose3d": lambda: on_sites(
        nn.Sequential(sparse.Conv3d(2, 1, 2, 2), sparse.ConvTranspose3d(1, 2, 2, 2))
    ),
    "Linear": lambda: on_sites(sparse.Linear(2, 3)),
    "BatchNorm": lambda: on_sites(sparse.BatchNorm(2, track_running_stats=False)),
    "frozen BatchNorm": lambda: on_sites(sparse.BatchNorm(2).eval()),
    "GroupNorm": lambda: on_sites(sparse.GroupNorm(1, 2)),
    "InstanceNorm": lambda: on_sites(sparse.InstanceNorm(2, affine=True)),
    "LayerNorm": lambda: on_sites(nn.Sequential(sparse.Linear(2, 3), sparse.LayerNorm(3))),
    "SyncBatchNorm": lambda: with_parameters(untracked(pk.nn.SyncBatchNorm(2)), floats(3, 2, 2)),
    "Sequential": lambda: on_sites(untracked(fused_block())),
    "frozen Sequential": lambda: on_sites(fused_block().eval()),
    "SetAbstraction": lambda: with_parameters(
        untracked(pk.nn.SetAbstraction(1, 2, [0.7], [3], [[2]])),
        floats(2, 5, 3),
        floats(2, 1, 5),
        unwrap=lambda out: out[1],
    ),
    "FeaturePropagation": lambda: on_fixed_points(
        untracked(pk.nn.FeaturePropagation(1, [2])), rand(2, 4, 3), None, rand(2, 6, 3)
    ),
    "PointNet2Segmenter": lambda: on_fixed_points(untracked(pointnet2()), rand(2, 6, 3)),
    "SparseUNet": lambda: on_sites(untracked(SparseUNet(2, 1, channels=(2, 2)))),
}
COMPAT = {
    "spconv convolutions": lambda: on_spconv(
        spconv.SubMConv3d(2, 2, (3, 1, 1)),
        nn.BatchNorm1d(2, track_running_stats=False),
        nn.ReLU(),
        spconv.SparseConv3d(2, 1, 2, 2, indice_key="down"),
        spconv.SparseInverseConv3d(1, 2, 2, indice_key="down"),
    ),
    "spconv pooling": lambda: on_spconv(
        spconv.SubMConv3d(2, 1, 1), spconv.SparseMaxPool3d(2), spconv.ToDense()
    ),
    "torchsparse convolutions": lambda: down_and_up(torchsparse),
    "legacy torchsparse convolutions": lambda: down_and_up(torchsparse_legacy),
    "torchsparse pooling": lambda: on_torchsparse(
        torchsparse, torchsparse.nn.GroupNorm(1, 2), torchsparse.nn.GlobalMaxPool()
    ),
    "torchsparse bird's-eye view": lambda: on_torchsparse(
        torchsparse, torchsparse.nn.ToDenseBEVConvolution(2, 1, (3, 3, 3), bias=True)
    ),
    "spvoxelize": lambda: (torchsparse.nn.functional.spvoxelize, floats(9, 2), indices(9), indices(5) + 1),
    "spdevoxelize": lambda: (
        partial(torchsparse.nn.functional.spdevoxelize, weights=rand(3, 8)),
        floats(5, 2),
        indices(3, 8),
    ),
    "tpk grouping": lambda: (tpk.grouping_operation, floats(2, 2, 6), indices(2, 3, 2) + 1),
    "tpk interpolation": lambda: (
        partial(tpk.three_interpolate, weight=rand(2, 2, 3)),
        floats(2, 2, 6),
        indices(2, 2, 3) + 1,
    ),
    "tpk chamfer": lambda: (ChamferFunction.apply, floats(2, 3, 3), floats(2, 4, 3)),
    "tpk gridding": lambda: (lambda points: GriddingFunction.apply(points, 2), floats(1, 3, 3)),
    "tpk cubic sampling": lambda: (
        CubicFeatureSamplingFunction.apply,
        floats(1, 3, 3),
        floats(1, 1, 2, 2, 2),
    ),
}


class RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "points_kernels":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))
