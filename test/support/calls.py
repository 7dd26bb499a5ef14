"""The op table: small calls of each op and layer, which every test that cuts across them reads.

test_contract.py, test_agreement.py, test_transforms.py and others choose their rows by `OpInfo`'s fields.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

import torch
from torch import nn

import points_kernels as pk
from points_kernels import sparse
from points_kernels.compat import torch_points_kernels as tpk
from points_kernels.compat import torchsparse, torchsparse_legacy
from points_kernels.compat.spconv import pytorch as spconv
from points_kernels.compat.torch_points_kernels.chamfer_dist import ChamferFunction
from points_kernels.compat.torch_points_kernels.cubic_feature_sampling import CubicFeatureSamplingFunction
from points_kernels.compat.torch_points_kernels.gridding import GriddingFunction
from points_kernels.fusion.sequence import Shortcut, run_layers
from points_kernels.models import SparseUNet
from points_kernels.ops.segments import gather_csr, segment_csr
from points_kernels.ops.spaced_neighbours import spaced_neighbours
from points_kernels.sparse import SparseTensor, conv3d, conv_transpose3d
from points_kernels.sparse._fusion import NATIVE
from support import box_calls, shape_calls
from support.call_parts import floats, indices, untracked, with_parameters
from support.clouds import batch_of, voxel_coords
from support.model_calls import abstraction, fused_block, on_fixed_points, pointnet2, there_and_back
from support.point_layer_calls import SAMPLES as POINT_LAYER_SAMPLES
from support.sparse_layer_calls import LAYER_SAMPLES


class Kind(Enum):
    """How much testing a row gets. The kernel calls of all but layers go to opcheck and are spoilt."""

    OP = auto()
    """A thin call of kernels: the contract and the transforms, with derivatives on every back end."""
    COMPOSED = auto()
    """Made of several ops: the same, but with derivatives on the CPU alone."""
    LAYER = auto()
    """A module with its parameters, or a drop-in layer's call: the transforms alone."""
    VARIANT = auto()
    """Further arguments for a kernel, or a call that does not compile: its kernel calls alone."""


@dataclass(frozen=True)
class OpInfo:
    sample: Callable[[], tuple]
    """Makes `(function, *tensors)`. Any other tensor must be a buffer of `function`, to follow the device."""
    kind: Kind = Kind.OP
    differentiable: bool = True
    """Whether the first result depends smoothly on every float tensor. If not, no result has a gradient."""
    autocast: bool = False
    """Whether autocast narrows the result. If not, it changes nothing."""
    syncs: bool = False
    """Whether it may make the host wait for the GPU. This and `autocast` are not read for layers."""
    vmap_all: bool = False
    """Whether `vmap` may run over its positions and indices too, as the results keep one shape."""
    eager_backward: bool = False
    """Whether eager mode has a backward pass of its own, which must step aside for higher derivatives."""
    updates_buffers: bool = False
    """`torch.func` refuses that, so the transforms leave the row out."""
    with_batch: Callable | None = None
    """A call on packed `(points, batch)`, which must refuse a bad batch vector."""
    module: Callable[[], nn.Module] | None = None
    """Makes the sparse layer with one channel, which must refuse an input on another device."""

    def prepare(self, device="cpu", dtype=None):
        """The function and fresh inputs. Floats require a gradient, and keep their dtype by default."""
        function, *inputs = self.sample()
        if isinstance(function, nn.Module):
            function.to(device)
        inputs = [t.detach().to(device) for t in inputs]
        return function, [t.to(dtype).requires_grad_() if t.is_floating_point() else t for t in inputs]


def rows(*kinds, **fields):
    """The names of the rows that are of one of these kinds, if any are given, and have these fields."""
    return [
        name
        for name, info in TABLE.items()
        if info.kind in (kinds or Kind) and all(bool(getattr(info, f)) == v for f, v in fields.items())
    ]


rand, IDS, TWELVE_IDS = torch.rand, batch_of([4, 0, 5]), batch_of([5, 0, 7])
NINE_POINTS = rand(9, 3, generator=torch.Generator().manual_seed(0))
POINTERS = torch.tensor([1, 3, 3, 4, 8])
GRID = 0.5, [0, 0, 0, 1, 1, 1]


def convolution(convolve, **options):
    def run(feats, coords, weight, bias):
        return convolve(SparseTensor(feats, coords, 2), weight, bias, **options).feats

    return run, rand(6, 2), voxel_coords(6, 2), rand(2, 1, 2, 2 // options.get("groups", 1), 2), rand(2)


class OnVoxels(nn.Module):
    """Runs `layer` where even the number of rows is unknown to tracing. `constants` follow its input."""

    def __init__(self, layer, *constants):
        super().__init__()
        self.layer, self.names = layer, [f"constant{at}" for at in range(len(constants))]
        for name, tensor in zip(self.names, constants, strict=True):
            self.register_buffer(name, tensor)
        self.register_buffer("points", rand(12, 3))
        self.register_buffer("batch", TWELVE_IDS)

    def forward(self, feats):
        x, _ = SparseTensor.from_points(self.points, feats, 0.3, self.batch)
        return features_of(self.layer(x, *(getattr(self, name) for name in self.names)))


def on_voxels(layer, *constants):
    return OnVoxels(layer, *constants), floats(12, 2)


def linear_on_voxels():
    """Half precision holds these features exactly, since they are averaged before autocast rounds them."""
    function, feats = on_voxels(nn.Sequential(sparse.Linear(2, 3), sparse.Tanh()))
    return function, (feats * 256).floor() / 256


def with_residual(*layers, training=True):
    """The layers, a shortcut around them and a ReLU, which eager mode fuses."""
    net = nn.Sequential(*layers).train(training)

    def run(feats, coords):
        x = SparseTensor(feats, coords)
        with torch.set_grad_enabled(training):
            return run_layers(NATIVE, [net, Shortcut(lambda: x), sparse.ReLU()], x).feats

    return run, rand(9, 3), voxel_coords(9, 2)


def frozen(layer):
    return torch.no_grad()(layer.eval().forward)


def one_voxel():
    return SparseTensor(torch.ones(1, 1), torch.zeros(1, 4, dtype=torch.int32))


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


search = partial(OpInfo, differentiable=False, vmap_all=True)
measure = partial(OpInfo, kind=Kind.COMPOSED, vmap_all=True)
move = partial(OpInfo, vmap_all=True)
conv = partial(OpInfo, autocast=True, syncs=True, eager_backward=True)
composed = partial(OpInfo, kind=Kind.COMPOSED)
voxel_op = partial(OpInfo, kind=Kind.COMPOSED, syncs=True)
variant = partial(OpInfo, kind=Kind.VARIANT)
layer_call = partial(OpInfo, kind=Kind.LAYER)

TABLE = {
    # Sampling and searches
    "fps dense": search(lambda: (partial(pk.furthest_point_sample, npoint=4), rand(2, 9, 3))),
    "fps packed": search(
        lambda: (lambda x, b: pk.furthest_point_sample(x, 2, batch=b, batch_size=3), rand(9, 3), IDS),
        with_batch=lambda p, b: pk.furthest_point_sample(p, 1, batch=b),
    ),
    "fps ratio": search(
        lambda: (lambda x, b: pk.furthest_point_sample(x, ratio=0.5, batch=b), rand(9, 3), IDS), syncs=True
    ),
    "fps counts": search(
        lambda: (
            lambda x, counts, b: pk.furthest_point_sample(x, counts, batch=b),
            rand(9, 3),
            torch.tensor([2, 0, 3]),
            IDS,
        ),
        syncs=True,
    ),
    "knn": measure(
        lambda: (lambda x, y, b: pk.knn(x, y, 3, batch_x=b, batch_y=b)[::-1], rand(9, 3), rand(9, 3), IDS),
        with_batch=lambda p, b: pk.knn(p, p, 1, batch_x=b, batch_y=b),
    ),
    "ball_query": measure(
        lambda: (lambda x, y: pk.ball_query(0.6, 3, x, y)[::-1], rand(2, 9, 3), rand(2, 4, 3)),
        with_batch=lambda p, b: pk.ball_query(1, 1, p, p, batch_x=b, batch_y=b),
    ),
    "ball_query packed": variant(
        lambda: (lambda x, b: pk.ball_query(0.5, 2, x, x, batch_x=b, batch_y=b), rand(9, 3), IDS),
        differentiable=False,
    ),
    "strict ball_query in 5-D": variant(
        lambda: (partial(pk.ball_query, 0.6, 3, inclusive=False), rand(2, 9, 5), rand(2, 4, 5)),
        differentiable=False,
    ),
    "fps in 5-D": search(lambda: (partial(pk.furthest_point_sample, npoint=4), rand(2, 9, 5))),
    "edges": OpInfo(
        lambda: (lambda x: pk.ball_query(0.5, 2, x, x).edges(), rand(9, 3)), differentiable=False, syncs=True
    ),
    "normals dense": measure(lambda: (partial(pk.estimate_normals, k=4, viewpoint=(0, 0, 2)), rand(2, 9, 3))),
    "normals packed": measure(
        lambda: (
            lambda x, b, v: pk.estimate_normals(x, 4, batch=b, viewpoint=v),
            rand(9, 3),
            IDS,
            indices(3, 3),
        ),
        with_batch=lambda p, b: pk.estimate_normals(p, batch=b),
    ),
    "curve_codes": search(lambda: (partial(pk.curve_codes, order="hilbert"), indices(9, 3) + 1)),
    "three_nn": measure(lambda: (pk.three_nn, rand(2, 9, 3), rand(2, 4, 3))),
    "radius_search": measure(
        lambda: (lambda x, y: pk.radius_search(x, y, 2)[::-1], floats(9, 3), floats(4, 3)),
        syncs=True,
        vmap_all=False,
        with_batch=lambda p, b: pk.radius_search(p, p, 1, batch_x=b, batch_y=b),
    ),
    "radius_search packed": variant(
        lambda: (lambda x, b: pk.radius_search(x, x, 0.5, batch_x=b, batch_y=b), rand(12, 3), TWELVE_IDS),
        differentiable=False,
        syncs=True,
    ),
    "spaced_neighbours": search(
        lambda: (
            lambda *lists: spaced_neighbours(pk.NeighbourLists(*lists), 3).idx,
            torch.tensor([0, 2, 2, 9]),
            torch.randperm(9),
            rand(9),
        )
    ),
    "voxelize": search(
        lambda: (partial(pk.voxelize, voxel_size=0.5), rand(9, 3)),
        syncs=True,
        with_batch=lambda p, b: pk.voxelize(p, 1, batch=b),
    ),
    "voxelize as traced": variant(
        lambda: (
            lambda x, b: torch.ops.points_kernels.voxelize_on_grid(x.detach(), b, floats(3) + 0.1, floats(3)),
            rand(9, 3),
            IDS,
        ),
        differentiable=False,
        syncs=True,
    ),
    # Boxes
    "box iou_bev": OpInfo(box_calls.iou_bev, vmap_all=True, eager_backward=True),
    "box iou_3d aligned": OpInfo(box_calls.aligned_iou_3d, eager_backward=True),
    "box shared area": composed(box_calls.shared_area),
    "box nms": search(box_calls.packed_nms, syncs=True, vmap_all=False),
    "box nms of one scene": variant(box_calls.plain_nms, differentiable=False, syncs=True),
    "box nms dense": search(box_calls.dense_nms),
    "points_in_boxes": search(box_calls.points_in_boxes, with_batch=box_calls.points_in_boxes_with_batch),
    "points_in_boxes dense": search(box_calls.dense_points_in_boxes),
    "box_members": search(box_calls.members, syncs=True, vmap_all=False),
    "voxel_query": search(box_calls.query_of_voxels),
    # Instances
    "region_grow": variant(
        lambda: (lambda x, b: pk.region_grow(x, b, b, radius=1, min_cluster_size=2), rand(9, 3), IDS),
        differentiable=False,
        syncs=True,
        with_batch=lambda p, b: pk.region_grow(p, p[:, 0].long(), b),
    ),
    "instance_iou": variant(
        lambda: (lambda b: pk.instance_iou([torch.arange(3)], b + 1, b), IDS),
        differentiable=False,
        syncs=True,
        with_batch=lambda p, b: pk.instance_iou([], p[:, 0].long(), b),
    ),
    # Moving features
    "gather dense": move(lambda: (pk.gather_operation, rand(2, 3, 5), indices(2, 4))),
    "gather packed": move(lambda: (pk.gather_operation, rand(5, 3), indices(4))),
    "group dense": move(lambda: (pk.grouping_operation, rand(2, 2, 5), indices(2, 3, 2))),
    "group packed": move(lambda: (pk.grouping_operation, rand(5, 3), indices(4, 2))),
    "interpolate dense": move(lambda: (pk.three_interpolate, rand(2, 2, 5), indices(2, 2, 3), rand(2, 2, 3))),
    "interpolate packed": move(lambda: (pk.three_interpolate, rand(5, 3), indices(4, 3), rand(4, 3))),
    "knn_interpolate": move(
        lambda: (pk.knn_interpolate, rand(5, 2), rand(5, 3), rand(4, 3)),
        with_batch=lambda p, b: pk.knn_interpolate(p, p, p, batch_x=b, batch_y=b),
    ),
    **{
        f"scatter {reduce}": move(
            lambda reduce=reduce: (partial(pk.scatter, size=5, reduce=reduce), rand(9, 2), indices(9))
        )
        for reduce in ("sum", "mean", "max", "min")
    },
    "scatter with winners": variant(
        lambda: (partial(pk.scatter, size=5, reduce="max", return_arg=True), rand(9, 2), indices(9))
    ),
    **{
        f"segment_csr {reduce}": move(
            lambda reduce=reduce: (lambda x, p: segment_csr(x, p, reduce)[0], rand(9, 2), POINTERS)
        )
        for reduce in ("sum", "mean", "max")
    },
    "gather_csr": move(lambda: (lambda x, p: gather_csr(x, p, 9), rand(4, 2), POINTERS)),
    # Convolution
    "conv": conv(lambda: convolution(conv3d)),
    "strided conv": conv(lambda: convolution(conv3d, stride=2)),
    "expanding depthwise conv": conv(lambda: convolution(conv3d, expand=True, groups=2)),
    "generative conv": conv(lambda: convolution(conv_transpose3d, stride=2, generative=True)),
    "conv strided on one axis": conv(lambda: convolution(conv3d, stride=(2, 1, 1)), kind=Kind.VARIANT),
    "conv with an epilogue": variant(
        lambda: with_residual(sparse.Conv3d(3, 3, (3, 1, 1)), sparse.BatchNorm(3), training=False),
        differentiable=False,
        syncs=True,
    ),
    # Losses and grids
    "chamfer dense": composed(lambda: (pk.chamfer_dist, floats(2, 5, 3), floats(2, 4, 3))),
    "earth_movers_distance": composed(lambda: (pk.earth_movers_distance, *floats(2, 2, 4, 3))),
    "chamfer packed": composed(
        lambda: (
            lambda x, y, b: pk.chamfer_dist(x, y, batch1=b, batch2=b),
            floats(12, 3),
            floats(12, 3),
            TWELVE_IDS,
        ),
        syncs=True,
        with_batch=lambda p, b: pk.chamfer_dist(p, p, batch1=b, batch2=b),
    ),
    "gridding": composed(lambda: (partial(pk.gridding, scale=2), floats(2, 4, 3))),
    "cubic sampling": composed(lambda: (pk.cubic_feature_sampling, floats(2, 3, 3), floats(2, 1, 2, 2, 2))),
    # Pooling and norms
    "max pool": voxel_op(lambda: on_voxels(sparse.MaxPool3d(2))),
    "average pool": voxel_op(lambda: on_voxels(sparse.AvgPool3d(3, 2))),
    "pool over 32 taps": variant(  # which takes another kind of kernel map
        lambda: on_voxels(sparse.AvgPool3d((2, 4, 4), 2)), syncs=True
    ),
    "global pool": voxel_op(lambda: on_voxels(sparse.global_pool)),
    "batch norm": voxel_op(lambda: on_voxels(sparse.BatchNorm(2)), updates_buffers=True),
    "batch norm with a residual": variant(lambda: with_residual(sparse.BatchNorm(3)), syncs=True),
    "batch norm in inference": variant(
        lambda: on_voxels(frozen(sparse.BatchNorm(2))), differentiable=False, syncs=True
    ),
    "group norm": voxel_op(lambda: on_voxels(sparse.GroupNorm(1, 2))),
    "instance norm": voxel_op(
        lambda: on_voxels(sparse.InstanceNorm(2, track_running_stats=True)), updates_buffers=True
    ),
    "layer norm": voxel_op(lambda: on_voxels(sparse.LayerNorm(2))),
    "sync batch norm": composed(lambda: (pk.nn.SyncBatchNorm(2), floats(3, 2, 4)), updates_buffers=True),
    "fused set abstraction": variant(lambda: abstraction(training=True)),
    "tiled set abstraction": variant(lambda: abstraction(training=True, by_tile=True)),
    "tiled set abstraction in inference": variant(
        lambda: abstraction(training=False, by_tile=True), differentiable=False
    ),
    "fused set abstraction in inference": variant(lambda: abstraction(training=False), differentiable=False),
    # Other calls on voxels
    "from_points": variant(
        lambda: on_voxels(nn.Identity()),
        syncs=True,
        with_batch=lambda p, b: SparseTensor.from_points(p, p, 1, b),
    ),
    "linear": voxel_op(linear_on_voxels, autocast=True),
    "union, prune": voxel_op(
        lambda: on_voxels(lambda x: sparse.union(x, sparse.prune(x, x.coords[:, 1] > 1)))
    ),
    "to_dense": voxel_op(lambda: on_voxels(partial(sparse.to_dense, shape=4))),
    "devoxelize": voxel_op(
        lambda: on_voxels(partial(sparse.devoxelize, voxel_size=0.3), rand(5, 3)),
        with_batch=lambda p, b: sparse.devoxelize(one_voxel(), p, 1, b),
    ),
    "devoxelize by position": variant(
        lambda: (there_and_back, floats(12, 3), floats(12, 2), floats(3) / 4 + 0.3, floats(3)), syncs=True
    ),
    "dynamic scatter": voxel_op(
        lambda: (pk.nn.DynamicScatter(*GRID, False), floats(12, 2), torch.randint(2, (12, 4)))
    ),
    "voxelization": voxel_op(lambda: (pk.nn.Voxelization(*GRID, 2, 4), floats(12, 4))),
    # Layers and models
    "Conv3d": layer_call(
        lambda: on_sites(sparse.Conv3d(2, 2, (3, 1, 1))), module=lambda: sparse.Conv3d(1, 1)
    ),
    "ConvTranspose3d": layer_call(
        lambda: on_sites(nn.Sequential(sparse.Conv3d(2, 1, 2, 2), sparse.ConvTranspose3d(1, 2, 2, 2))),
        module=lambda: sparse.ConvTranspose3d(1, 1),
    ),
    "Linear": layer_call(lambda: on_sites(sparse.Linear(2, 3)), module=lambda: sparse.Linear(1, 1)),
    "BatchNorm": layer_call(
        lambda: on_sites(sparse.BatchNorm(2, track_running_stats=False)), module=lambda: sparse.BatchNorm(1)
    ),
    "frozen BatchNorm": layer_call(lambda: on_sites(sparse.BatchNorm(2).eval())),
    "GroupNorm": layer_call(lambda: on_sites(sparse.GroupNorm(1, 2)), module=lambda: sparse.GroupNorm(1, 1)),
    "InstanceNorm": layer_call(
        lambda: on_sites(sparse.InstanceNorm(2, affine=True)),
        module=lambda: sparse.InstanceNorm(1, affine=True),
    ),
    "LayerNorm": layer_call(
        lambda: on_sites(nn.Sequential(sparse.Linear(2, 3), sparse.LayerNorm(3))),
        module=lambda: sparse.LayerNorm(1),
    ),
    "SyncBatchNorm": layer_call(lambda: with_parameters(untracked(pk.nn.SyncBatchNorm(2)), floats(3, 2, 2))),
    "Sequential": layer_call(lambda: on_sites(untracked(fused_block())), eager_backward=True),
    "frozen Sequential": layer_call(lambda: on_sites(fused_block().eval())),
    "SetAbstraction": layer_call(
        lambda: with_parameters(
            untracked(pk.nn.SetAbstraction(1, 2, [0.7], [3], [[2]])),
            floats(2, 5, 3),
            floats(2, 1, 5),
            unwrap=lambda out: out[1],
        )
    ),
    "FeaturePropagation": layer_call(
        lambda: with_parameters(
            untracked(pk.nn.FeaturePropagation(2, [2])),
            *(floats(2, *shape) for shape in [(4, 3), (1, 4), (6, 3), (1, 6)]),
        )
    ),
    "PointNet2Segmenter": layer_call(
        lambda: on_fixed_points(untracked(pointnet2()), rand(2, 6, 3)), eager_backward=True
    ),
    "packed PointNet2Segmenter": layer_call(
        lambda: with_parameters(
            untracked(pointnet2()), floats(9, 1), wrap=lambda features: (NINE_POINTS, features, IDS)
        ),
        with_batch=lambda p, b: pointnet2()(p, p[:, :1], b),
    ),
    "PointNet2Segmenter by position": variant(
        lambda: with_parameters(untracked(pointnet2()), floats(2, 6, 3), floats(2, 1, 6)), syncs=True
    ),
    "packed PointNet2Segmenter by position": variant(
        lambda: with_parameters(untracked(pointnet2()), floats(9, 3), floats(9, 1), IDS), syncs=True
    ),
    "SparseUNet": layer_call(lambda: on_sites(untracked(SparseUNet(2, 1, channels=(2, 2))))),
    # Drop-in layers
    **{name: layer_call(sample) for name, sample in LAYER_SAMPLES.items()},
    "spconv convolutions": layer_call(
        lambda: on_spconv(
            spconv.SubMConv3d(2, 2, (3, 1, 1)),
            nn.BatchNorm1d(2, track_running_stats=False),
            nn.ReLU(),
            spconv.SparseConv3d(2, 1, 2, 2, indice_key="down"),
            spconv.SparseInverseConv3d(1, 2, 2, indice_key="down"),
        )
    ),
    "spconv pooling": layer_call(
        lambda: on_spconv(spconv.SubMConv3d(2, 1, 1), spconv.SparseMaxPool3d(2), spconv.ToDense())
    ),
    "torchsparse convolutions": layer_call(lambda: down_and_up(torchsparse)),
    "legacy torchsparse convolutions": layer_call(lambda: down_and_up(torchsparse_legacy)),
    "torchsparse pooling": layer_call(
        lambda: on_torchsparse(torchsparse, torchsparse.nn.GroupNorm(1, 2), torchsparse.nn.GlobalMaxPool())
    ),
    "torchsparse bird's-eye view": layer_call(
        lambda: on_torchsparse(torchsparse, torchsparse.nn.ToDenseBEVConvolution(2, 1, (3, 3, 3), bias=True))
    ),
    "spvoxelize": layer_call(
        lambda: (torchsparse.nn.functional.spvoxelize, floats(9, 2), indices(9), indices(5) + 1)
    ),
    "spdevoxelize": layer_call(
        lambda: (
            partial(torchsparse.nn.functional.spdevoxelize, weights=rand(3, 8)),
            floats(5, 2),
            indices(3, 8),
        )
    ),
    **{name: layer_call(sample) for name, sample in (POINT_LAYER_SAMPLES | shape_calls.SAMPLES).items()},
    "tpk grouping": layer_call(
        lambda: (tpk.grouping_operation, floats(2, 2, 6), indices(2, 3, 2) + 1), vmap_all=True
    ),
    "tpk interpolation": layer_call(
        lambda: (partial(tpk.three_interpolate, weight=rand(2, 2, 3)), floats(2, 2, 6), indices(2, 2, 3) + 1)
    ),
    "tpk chamfer": layer_call(lambda: (ChamferFunction.apply, floats(2, 3, 3), floats(2, 4, 3))),
    "tpk gridding": layer_call(lambda: (lambda points: GriddingFunction.apply(points, 2), floats(1, 3, 3))),
    "tpk cubic sampling": layer_call(
        lambda: (CubicFeatureSamplingFunction.apply, floats(1, 3, 3), floats(1, 1, 2, 2, 2))
    ),
}
