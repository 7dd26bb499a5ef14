"""Compares a sparse convolution's sites, values and gradients with torch's dense one."""

import torch

from points_kernels.sparse import SparseTensor, conv3d, conv_transpose3d
from support.clouds import assert_equal, assert_rounded, voxel_coords
from support.oracles import DenseGrid


def triple(value):
    return (value,) * 3 if isinstance(value, int) else value


def expected_sites(mode, grid, coords, size):
    if mode == "plain":
        floored = torch.cat([coords[:, :1], coords[:, 1:] // grid.stride.int()], dim=1)
        return coords if (grid.stride == 1).all() else floored.unique(dim=0)
    if mode == "onto-target":
        return voxel_coords(len(coords))
    dense = grid.conv if mode == "expand" else grid.conv_transpose
    return grid.occupied(*dense(torch.ones(len(coords), 1), coords, torch.ones(*size, 1, 1)))


def assert_matches_dense(
    device,
    mode,
    geometry,
    channels=(3, 5),
    groups=1,
    dtypes=(torch.float64,) * 2,
    coords=None,
    rounded_to=None,
):
    size, stride, padding, dilation = map(triple, geometry)
    coords = voxel_coords(90) if coords is None else coords
    grid = DenseGrid(size, stride, padding, dilation)
    sites = expected_sites(mode, grid, coords, size)
    shapes = [(len(coords), channels[0]), (*size, channels[0] // groups, channels[1]), channels[1:]]
    inputs = [torch.randn(shape).to(dtype) for shape, dtype in zip(shapes, (*dtypes, dtypes[1]), strict=True)]
    if rounded_to is not None:
        inputs = [t.to(rounded_to).to(t.dtype) for t in inputs]
    if dtypes[0] != dtypes[1]:  # a device may round the weights to the features' dtype
        inputs[1] = inputs[1].to(dtypes[0]).to(dtypes[1])

    feats, weight, bias = ours = [t.to(device, copy=True).requires_grad_() for t in inputs]
    arguments = (
        SparseTensor(feats, coords.to(device), stride),
        weight,
        bias,
        stride,
        padding,
        dilation,
        groups,
    )
    if mode in ("plain", "expand"):
        out, dense = conv3d(*arguments, expand=mode == "expand"), grid.conv
        assert out.stride == tuple(step * step for step in stride)
    else:
        target = SparseTensor(feats, sites.to(device)) if mode == "onto-target" else None
        out, dense = conv_transpose3d(*arguments, target, generative=target is None), grid.conv_transpose
        assert out.stride == (1, 1, 1)
    assert_equal(out.coords, sites)

    exact = [t.to(torch.float64, copy=True).requires_grad_() for t in inputs]
    expected = grid.read(*dense(exact[0], coords, exact[1], groups), sites) + exact[2]
    terms = max(len(sites), inputs[1].numel() // min(channels))
    assert_rounded(out.feats, expected, dtypes[0], terms)
    grad = torch.randn(expected.shape).to(rounded_to).to(dtypes[0])
    out.feats.backward(grad.to(device))
    expected.backward(grad.double())
    for mine, theirs in zip(ours, exact, strict=True):
        assert_rounded(mine.grad, theirs.grad, mine.dtype, terms)
