"""Samples for the op table: the MinkowskiEngine layer, spconv's pooling and tables, and spconv 1.x."""

import torch
from torch import nn

from points_kernels.compat import MinkowskiEngine as ME
from points_kernels.compat import spconv_legacy
from points_kernels.compat.spconv import pytorch as spconv
from support.call_parts import floats, untracked, with_parameters
from support.clouds import voxel_coords


def on_minkowski(*layers):
    coords = voxel_coords(9, 3)
    return with_parameters(
        untracked(nn.Sequential(*layers)),
        floats(9, 2),
        wrap=lambda feats: (ME.SparseTensor(feats, coords),),
        unwrap=lambda out: out.F,
    )


def minkowski_convolutions():
    return on_minkowski(
        ME.MinkowskiConvolution(2, 2, (2, 1, 1), 2, bias=True, dimension=3),
        ME.MinkowskiBatchNorm(2),
        ME.MinkowskiReLU(inplace=True),
        ME.MinkowskiConvolutionTranspose(2, 2, 2, 2, dimension=3),
        ME.MinkowskiChannelwiseConvolution(2, (1, 3, 1), dimension=3),
    )


def minkowski_pooling():
    return on_minkowski(
        ME.MinkowskiInstanceNorm(2),
        ME.MinkowskiMaxPooling(2, 2, dimension=3),
        ME.MinkowskiPoolingTranspose(3, 2, dimension=3),
        ME.MinkowskiAvgPooling(3, dimension=3),
    )


def minkowski_fields_and_sets():
    points = voxel_coords(9, 2) + torch.rand(9, 4) * torch.tensor([0, 2, 2, 2])

    def run(feats):
        field = ME.TensorField(feats, points)
        x = field.sparse(2)
        x = ME.MinkowskiUnion()(x, field.splat()) * ME.MinkowskiPruning()(x, x.C[:, 0] > 0)
        x = ME.MinkowskiBroadcastMultiplication()(x, ME.MinkowskiGlobalAvgPooling()(x))
        return ME.cat(x.slice(field), x.interpolate(field)).F

    return run, floats(9, 2)


def spconv_tables():
    indices = voxel_coords(9, 3) + torch.tensor([0, 3, 2, 4], dtype=torch.int32)
    branches = spconv.ConcatTable().add(spconv.SparseAvgPool3d(3, 1, 1)).add(spconv.SparseReLU())
    net = spconv.SparseSequential(branches, spconv.tables.AddTableMisaligned(), spconv.SparseGlobalAvgPool())
    return lambda feats: net(spconv.SparseConvTensor(feats, indices, [4, 4, 4], 2)), floats(9, 2)


def legacy_spconv():
    indices = voxel_coords(9, 3) + torch.tensor([0, 3, 2, 4], dtype=torch.int32)
    net = spconv_legacy.SparseSequential(
        spconv_legacy.SubMConv3d(2, 1, (3, 1, 1), indice_key="same"),
        nn.Tanh(),
        spconv_legacy.SubMConv3d(1, 1, (1, 3, 1), indice_key="same"),
        spconv_legacy.SparseConv3d(1, 1, 2, 2, indice_key="down"),
        spconv_legacy.SparseInverseConv3d(1, 2, 2, "down"),
    )
    return with_parameters(
        net,
        floats(9, 2),
        wrap=lambda feats: (spconv_legacy.SparseConvTensor(feats, indices, [4, 4, 4], 2),),
        unwrap=lambda out: out.features,
    )


LAYER_SAMPLES = {
    "MinkowskiEngine convolutions": minkowski_convolutions,
    "MinkowskiEngine pooling": minkowski_pooling,
    "MinkowskiEngine fields and sets": minkowski_fields_and_sets,
    "spconv tables": spconv_tables,
    "legacy spconv": legacy_spconv,
}
