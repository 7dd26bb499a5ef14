"""The models that each format version stores whole, and how to run them."""

import torch
from torch import nn

from points_kernels import models, sparse
from points_kernels import nn as layers
from points_kernels.compat import torchsparse, torchsparse_legacy
from points_kernels.compat.spconv import pytorch as spconv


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


def _torchsparse_layers(dialect):
    return nn.Sequential(
        dialect.backbones.SparseResBlock(2, 3, 3),
        dialect.backbones.SparseConvBlock(3, 2, 2, stride=2),
        dialect.nn.Conv3d(2, 2, 2, stride=2, transposed=True, bias=True),
        dialect.nn.GroupNorm(1, 2),
        dialect.nn.LeakyReLU(),
    )


def whole_models():
    return {
        "layers": _native_layers(),
        "unet": models.SparseUNet(2, 3, channels=(2, 3)),
        "pointnet": models.PointNet2Segmenter(2, 3, npoints=[8], radii=[0.5], channels=[4], nsample=4),
        "voxelization": layers.Voxelization([0.5] * 3, [0, 0, 0, 1, 1, 1], 3, 20),
        "spconv": _spconv_layers(),
        "torchsparse": _torchsparse_layers(torchsparse),
        "torchsparse_legacy": _torchsparse_layers(torchsparse_legacy),
    }


def run(name, model, feats, coords, xyz):
    if name == "pointnet":
        return model(xyz[None], feats.T[None])
    if name == "voxelization":
        return model(xyz)[0]
    return feats_of(model(tensor_for(name, feats, coords)))


def upsamplers():
    """For each compatibility layer, a strided layer and the one that undoes it."""
    return {
        "spconv": (
            spconv.SparseConv3d(2, 2, 3, 2, indice_key="down"),
            spconv.SparseInverseConv3d(2, 2, 3, indice_key="down"),
        ),
        **{
            name: (dialect.nn.Conv3d(2, 2, 3, 2), dialect.nn.Conv3d(2, 2, 3, 2, transposed=True))
            for name, dialect in (("torchsparse", torchsparse), ("torchsparse_legacy", torchsparse_legacy))
        },
    }


def tensor_for(name, feats, coords):
    if name == "spconv":
        return spconv.SparseConvTensor(feats, coords, [6, 6, 6], 2)
    if name == "torchsparse":
        return torchsparse.SparseTensor(feats, coords)
    if name == "torchsparse_legacy":
        return torchsparse_legacy.SparseTensor(feats, coords.roll(-1, 1))
    return sparse.SparseTensor(feats, coords)


def feats_of(out):
    if isinstance(out, torch.Tensor):
        return out
    return out.features if isinstance(out, spconv.SparseConvTensor) else out.feats


class Program(nn.Module):
    """Convolution, pooling, voxelisation, sampling, search and interpolation, in one graph."""

    def __init__(self):
        super().__init__()
        self.voxels = nn.Sequential(sparse.Conv3d(2, 2, 2, 2), sparse.MaxPool3d(3, 1))
        self.up = sparse.ConvTranspose3d(2, 2, 2, 2)
        self.points = models.PointNet2Segmenter(2, 3, npoints=[8], radii=[0.5], channels=[4], nsample=4)

    def forward(self, feats, xyz):
        x, _ = sparse.SparseTensor.from_points(xyz, feats, 0.2)
        return self.up(self.voxels(x)).feats, self.points(xyz[None], feats.T[None])
