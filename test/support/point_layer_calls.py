"""The op table's sample calls of the layers for point libraries."""

import torch

from points_kernels.compat import pointops, torch_scatter
from points_kernels.compat.pointnet2_ops import pointnet2_utils
from support.call_parts import floats, indices


def rows(*shape):
    return torch.randint(5, shape)


def grouping_with_offsets(feat, xyz, centres, idx):
    return pointops.grouping(idx, feat, xyz, centres, with_xyz=True)


def interpolation(feat, cells, offset):
    return pointops.interpolation(cells, cells + 1, feat, offset, offset)


def aggregation(features, position, weight, idx):
    return pointops.aggregation(
        features, position + pointops.subtraction(features, features, idx), weight, idx
    )


def attention(query, key, target, refer):
    scale = torch.ones(2, dtype=query.dtype, device=query.device)
    relation = pointops.attention_relation_step(query, key, scale, target, refer)
    return pointops.attention_fusion_step(relation, key, target, refer)


def three_interpolate(features, idx):
    return pointnet2_utils.three_interpolate(features, idx, idx / 4)


def every_reduction(src, index):
    names = ("sum", "mul", "mean", "min", "max")
    return torch.stack([torch_scatter.scatter(src, index, dim_size=5, reduce=name) for name in names])


def segments(src, indptr, index):
    means = torch_scatter.gather_csr(torch_scatter.segment_mean_csr(src, indptr), indptr)
    return torch_scatter.gather_coo(torch_scatter.segment_max_coo(src * means, index)[0], index)


def composites(src, index):
    names = ("softmax", "log_softmax", "logsumexp", "std")
    return torch.cat([getattr(torch_scatter, f"scatter_{name}")(src, index, 0) for name in names])


SAMPLES = {
    "pointnet2_ops groups": lambda: (
        pointnet2_utils.QueryAndGroup(0.7, 3),
        floats(1, 5, 3),
        floats(1, 2, 3),
        floats(1, 2, 5),
    ),
    "pointnet2_ops interpolation": lambda: (three_interpolate, floats(2, 2, 5), rows(2, 2, 3)),
    "pointops grouping": lambda: (
        grouping_with_offsets,
        floats(5, 2),
        floats(5, 3),
        floats(2, 3),
        indices(2, 3),
    ),
    "pointops interpolation": lambda: (interpolation, floats(6, 2), rows(6, 3), torch.tensor([4, 6])),
    "pointops aggregation": lambda: (aggregation, floats(5, 4), floats(5, 2, 4), floats(5, 2, 2), rows(5, 2)),
    "pointops attention": lambda: (attention, floats(5, 2, 2), floats(5, 2, 2), rows(6), rows(6)),
    "torch_scatter reductions": lambda: (every_reduction, floats(2, 7), rows(2, 7)),
    "torch_scatter segments": lambda: (
        segments,
        floats(5, 2),
        torch.tensor([0, 2, 2, 5]),
        rows(5).sort().values,
    ),
    "torch_scatter composites": lambda: (composites, floats(9, 2), rows(9)),
}
