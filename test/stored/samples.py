"""The models that each format version stores, and how to run them.

A stored state dict is loaded into a new model from here, so a model that has been recorded must not change.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from points_kernels import models, sparse
from points_kernels import nn as layers
from points_kernels.compat import MinkowskiEngine as ME
from points_kernels.compat import torchsparse, torchsparse_legacy
from points_kernels.compat.MinkowskiEngine.modules import resnet_block, senet_block
from points_kernels.compat.pointnet2_ops import pointnet2_modules as pointnet2
from points_kernels.compat.spconv import pytorch as spconv

DIALECTS = {"torchsparse": torchsparse, "torchsparse_legacy": torchsparse_legacy}
GRID = [0.5] * 3, [0, 0, 0, 1, 1, 1]


class Sample(NamedTuple):
    make: Callable[[], nn.Module]
    run: Callable[..., torch.Tensor]
    """Takes the model, and `feats`, `coords` and `xyz`."""


def tensor_for(library, feats, coords, ndim=3):
    if library == "spconv":
        return spconv.SparseConvTensor(feats, coords[:, : 1 + ndim], [6] * ndim, 2)
    if library == "torchsparse":
        return torchsparse.SparseTensor(feats, coords)
    if library == "torchsparse_legacy":
        return torchsparse_legacy.SparseTensor(feats, coords.roll(-1, 1))
    if library == "MinkowskiEngine":
        return ME.SparseTensor(feats, coords)
    return sparse.SparseTensor(feats, coords)


def feats_of(out):
    """Of several results, as one vector."""
    if isinstance(out, list | tuple):
        return torch.cat([feats_of(part).flatten() for part in out])
    if isinstance(out, torch.Tensor):
        return out
    return next(getattr(out, name) for name in ("feats", "features", "F") if hasattr(out, name))


def _on(library, ndim=3):
    """Runs a model on that library's tensor, or each model of a plain `ModuleList`."""

    def run(model, feats, coords, xyz):
        if ndim < 3:  # one row for each site
            coords = coords[:, : 1 + ndim].unique(dim=0)
        x = tensor_for(library, feats[: len(coords)], coords, ndim)
        return feats_of([each(x) for each in model] if type(model) is nn.ModuleList else model(x))

    return run


def _native_layers():
    return nn.Sequential(
        sparse.Conv3d(2, 2, (3, 1, 1)),
        layers.convert_sync_batchnorm(sparse.BatchNorm(2)),
        sparse.LeakyReLU(),
        sparse.MaxPool3d(2),
        sparse.GroupNorm(1, 2),
        sparse.AvgPool3d(3, 1),
        sparse.ConvTranspose3d(2, 3, 2, 2),
        sparse.InstanceNorm(3),
        sparse.LayerNorm(3),
        sparse.Linear(3, 2),
    )


def _native_sequence():
    rowwise = sparse.ELU, sparse.GELU, sparse.SiLU, sparse.Sigmoid, sparse.Tanh, sparse.Dropout
    block = sparse.Conv3d(2, 2, (3, 1, 1)), sparse.BatchNorm(2), sparse.ReLU()
    return sparse.Sequential(*block, *(kind() for kind in rowwise))


def _spconv_layers():
    return spconv.SparseSequential(
        spconv.SubMConv3d(2, 2, (3, 1, 1), indice_key="fine"),
        nn.BatchNorm1d(2),
        nn.ReLU(),
        spconv.SparseConv3d(2, 3, 2, 2, indice_key="down"),
        spconv.SparseInverseConv3d(3, 2, 2, indice_key="down"),
        spconv.SparseMaxPool3d(2),
        spconv.ToDense(),
    )


def _spconv_windows(ndim):
    def layer(name, *arguments, **options):
        return getattr(spconv, f"{name}{ndim}d")(*arguments, **options)

    return spconv.SparseSequential(
        layer("SubMConv", 2, 2, 3),
        layer("SparseConv", 2, 2, 2, 2, indice_key="down", record_voxel_count=True),
        layer("SparseInverseConv", 2, 2, 2, indice_key="down"),
        layer("SparseAvgPool", 2),
        layer("SparseConvTranspose", 2, 2, 2, 2, algo=spconv.ConvAlgo.Native),
        layer("SparseMaxPool", 2),
    )


def _spconv_others():
    def joined_by(table):
        branches = spconv.ConcatTable().add(spconv.Identity()).add(spconv.SparseIdentity())
        return spconv.SparseSequential(branches, table)

    return nn.ModuleList(
        [
            spconv.SparseSequential(spconv.SparseBatchNorm(2), spconv.SparseReLU(), spconv.RemoveGrid()),
            spconv.modules.SparseSyncBatchNorm(2),
            layers.convert_sync_batchnorm(spconv.SparseBatchNorm(2)),
            *(joined_by(kind()) for kind in (spconv.AddTable, spconv.JoinTable)),
            joined_by(spconv.tables.AddTableMisaligned()),
            spconv.SparseGlobalAvgPool(),
            spconv.SparseGlobalMaxPool(),
        ]
    )


def _torchsparse_layers(dialect):
    return nn.Sequential(
        dialect.backbones.SparseResBlock(2, 3, 3),
        dialect.backbones.SparseConvBlock(3, 2, 2, stride=2),
        dialect.nn.Conv3d(2, 2, 2, stride=2, transposed=True, bias=True),
        dialect.nn.GroupNorm(1, 2),
        dialect.nn.LeakyReLU(),
    )


def _torchsparse_others(dialect):
    spnn = dialect.nn
    return nn.ModuleList(
        [
            dialect.backbones.SparseResNet([(1, 2, 2, 2)], in_channels=2),
            dialect.backbones.SparseResUNet(2, [2], [2], in_channels=2),
            layers.convert_sync_batchnorm(spnn.BatchNorm(2)),
            nn.Sequential(spnn.InstanceNorm(2), spnn.SiLU(), spnn.SparseCrop((1, 1, 1), (5, 5, 5))),
            spnn.GlobalAvgPool(),
            spnn.GlobalMaxPool(),
            spnn.ToBEVReduction(),
            spnn.ToBEVConvolution(2, 1, 6),
            spnn.ToDenseBEVConvolution(2, 1, (6, 6, 6)),
            spnn.ToBEVHeightCompression(2, (6, 6, 6)),
        ]
    )


def _minkowski_layers():
    cross = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=3)
    return nn.Sequential(
        ME.MinkowskiConvolution(2, 2, kernel_generator=cross, bias=True, dimension=3),
        ME.MinkowskiBatchNorm(2),
        ME.MinkowskiReLU(inplace=True),
        resnet_block.BasicBlock(2, 2, dimension=3),
        senet_block.SEBasicBlock(2, 2, reduction=1, D=3),
        ME.MinkowskiConvolution(2, 4, 2, 2, dimension=3),
        resnet_block.Bottleneck(4, 1, dimension=3),
        senet_block.SEBottleneck(4, 1, reduction=2),
        ME.MinkowskiConvolutionTranspose(4, 2, 2, 2, dimension=3),
        ME.MinkowskiSyncBatchNorm(2),
        ME.MinkowskiChannelwiseConvolution(2, 3, dimension=3),
        ME.MinkowskiLinear(2, 2),
    )


def _minkowski_others():
    def then_up(pooling, upsampling):
        return nn.Sequential(pooling(2, 2, dimension=3), upsampling)

    arguments = {ME.MinkowskiThreshold: (0.1, -1)}
    arguments |= dict.fromkeys((ME.MinkowskiSoftmax, ME.MinkowskiSoftmin, ME.MinkowskiLogSoftmax), (1,))
    names = (
        "AlphaDropout CELU Dropout ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid"
        " LogSoftmax PReLU RReLU ReLU6 SELU SiLU Sigmoid Softmax Softmin Softplus Softshrink Softsign Tanh"
        " Tanhshrink Threshold"
    )
    activations = [getattr(ME, f"Minkowski{name}") for name in names.split()]
    stacks = ME.MinkowskiStackCat, ME.MinkowskiStackMean, ME.MinkowskiStackVar
    return nn.ModuleList(
        [
            ME.MinkowskiStackSum(*(kind(*arguments.get(kind, ())) for kind in activations)),
            *(kind(ME.MinkowskiSinusoidal(2, 2), ME.MinkowskiInstanceNorm(2)) for kind in stacks),
            nn.Sequential(ME.MinkowskiStableInstanceNorm(2), ME.MinkowskiToFeature()),
            nn.Sequential(ME.MinkowskiToDenseTensor(), ME.MinkowskiToSparseTensor()),
            then_up(ME.MinkowskiAvgPooling, ME.MinkowskiPoolingTranspose(2, 2, dimension=3)),
            then_up(
                ME.MinkowskiMaxPooling, ME.MinkowskiGenerativeConvolutionTranspose(2, 1, 2, 2, dimension=3)
            ),
            ME.MinkowskiSumPooling(3, dimension=3),
            ME.MinkowskiGlobalPooling(),
            ME.MinkowskiGlobalAvgPooling(),
            ME.MinkowskiGlobalMaxPooling(),
            ME.MinkowskiGlobalSumPooling(),
        ]
    )


def _minkowski_pairs():
    kinds = ("", "Addition", "Concatenation", "Multiplication")
    broadcasts = (getattr(ME, f"MinkowskiBroadcast{kind}")() for kind in kinds)
    return nn.ModuleList(
        [ME.MinkowskiPruning(), ME.MinkowskiInterpolation(), ME.MinkowskiUnion(), *broadcasts]
    )


def _run_minkowski_pairs(model, feats, coords, xyz):
    x = ME.SparseTensor(feats, coords)
    pruning, interpolation, union, *broadcasts = model
    pooled, points = ME.MinkowskiGlobalAvgPooling()(x), coords + nn.functional.pad(xyz, (1, 0))
    parts = union(x, pruning(x, feats[:, 0] > 0)), interpolation(x, points)
    return feats_of([*parts, *(broadcast(x, pooled) for broadcast in broadcasts)])


def _pointnet2_ops():
    return nn.ModuleList(
        [
            pointnet2.PointnetSAModuleMSG(8, [0.3, 0.6], [2, 4], [[2, 2], [2, 2]]),
            pointnet2.PointnetSAModule([4, 3], bn=False),
            pointnet2.PointnetFPModule([6, 2]),
        ]
    )


def _run_pointnet2_ops(model, feats, coords, xyz):
    local, whole, propagate = model
    xyz, feats = xyz[None], feats.T[None].contiguous()
    centres, coarse = local(xyz, feats)
    return feats_of([whole(centres, coarse)[1], propagate(xyz, centres, feats, coarse)])


MODELS = {
    "layers": Sample(_native_layers, _on("native")),
    "sequence": Sample(_native_sequence, _on("native")),
    "unet": Sample(partial(models.SparseUNet, 2, 3, channels=(2, 3)), _on("native")),
    "pointnet": Sample(
        partial(models.PointNet2Segmenter, 2, 3, npoints=[8], radii=[0.5], channels=[4], nsample=4),
        lambda model, feats, coords, xyz: model(xyz[None], feats.T[None]),
    ),
    "voxelization": Sample(
        partial(layers.Voxelization, *GRID, 3, 20), lambda model, feats, coords, xyz: model(xyz)[0]
    ),
    "dynamic scatter": Sample(
        partial(layers.DynamicScatter, *GRID, True),
        lambda model, feats, coords, xyz: model(feats, coords // 3)[0],
    ),
    "spconv": Sample(_spconv_layers, _on("spconv")),
    **{f"spconv in {n}-D": Sample(partial(_spconv_windows, n), _on("spconv", n)) for n in (1, 2, 3)},
    "spconv, others": Sample(_spconv_others, _on("spconv")),
    **{name: Sample(partial(_torchsparse_layers, each), _on(name)) for name, each in DIALECTS.items()},
    **{
        f"{name}, others": Sample(partial(_torchsparse_others, each), _on(name))
        for name, each in DIALECTS.items()
    },
    "MinkowskiEngine": Sample(_minkowski_layers, _on("MinkowskiEngine")),
    "MinkowskiEngine, others": Sample(_minkowski_others, _on("MinkowskiEngine")),
    "MinkowskiEngine, two inputs": Sample(_minkowski_pairs, _run_minkowski_pairs),
    "pointnet2_ops": Sample(_pointnet2_ops, _run_pointnet2_ops),
}


def upsamplers():
    """For each library, a strided layer and the one that undoes it."""
    return {
        "native": (sparse.Conv3d(2, 2, 3, 2), sparse.ConvTranspose3d(2, 2, 3, 2)),
        "spconv": (
            spconv.SparseConv3d(2, 2, 3, 2, indice_key="down"),
            spconv.SparseInverseConv3d(2, 2, 3, indice_key="down"),
        ),
        **{
            name: (dialect.nn.Conv3d(2, 2, 3, 2), dialect.nn.Conv3d(2, 2, 3, 2, transposed=True))
            for name, dialect in DIALECTS.items()
        },
        "MinkowskiEngine": (
            ME.MinkowskiConvolution(2, 2, 3, 2, dimension=3),
            ME.MinkowskiConvolutionTranspose(2, 2, 3, 2, dimension=3),
        ),
    }


def point_tensors(feats, coords):
    """The tensors that hold points rather than sites, each with a layer that takes it."""
    return {
        "MinkowskiEngine field": (ME.TensorField(feats, coords / 1.0), ME.MinkowskiToSparseTensor()),
        "torchsparse points": (torchsparse_legacy.PointTensor(feats, coords / 1.0), nn.Identity()),
    }
