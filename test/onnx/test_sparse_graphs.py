"""The graphs of the sparse ops, against torch's dense convolution and against the kernels."""

import pytest
import torch

from points_kernels import sparse
from points_kernels.sparse import SparseTensor, conv3d, conv_transpose3d
from support.clouds import voxel_coords
from support.dense_reference import expected_sites
from support.onnx_graphs import assert_agree, exported
from support.oracles import DenseGrid

# Mode, size, stride, padding, dilation and groups.
CONVOLUTIONS = [
    ("plain", (3, 3, 3), 1, 2, 2, 1),
    ("plain", (5, 3, 2), 1, (2, 1, 0), 1, 1),  # too many taps for a table
    ("plain", (2, 2, 2), 2, 0, 1, 2),
    ("expand", (3, 1, 2), (2, 1, 3), (1, 0, 0), 1, 4),
    ("generative", (2, 3, 1), 2, (0, 1, 0), 1, 1),
]


@pytest.fixture(scope="module")
def convolutions():
    weights = [torch.randn(*size, 4 // groups, 8) for _, size, *_, groups in CONVOLUTIONS]
    bias = torch.randn(8)

    def ops(feats, coords):
        x, results = SparseTensor(feats, coords, 2), []
        for weight, (mode, _, *geometry) in zip(weights, CONVOLUTIONS, strict=True):
            if mode == "generative":
                out = conv_transpose3d(x, weight, bias, *geometry, generative=True)
            else:
                out = conv3d(x, weight, bias, *geometry, expand=mode == "expand")
            results += [out.coords, out.feats]
        return results

    return exported(ops, (torch.randn(20, 4), voxel_coords(20).long()), ["n", "n"]), ops, weights, bias


@pytest.mark.parametrize(("corner", "side"), [(0, 15), (0, 30), (-(10**9), 20)])
def test_convolutions_match_dense_ones(convolutions, corner, side):
    """The graph takes a table for the crowded sites, and pairs for the scattered ones."""
    run, _, weights, bias = convolutions
    feats, coords, expected = torch.randn(5000, 4), voxel_coords(5000, side), []
    coords[:, 1:] += corner
    for weight, (mode, size, *geometry, groups) in zip(weights, CONVOLUTIONS, strict=True):
        grid = DenseGrid(size, *geometry)
        sites = expected_sites(mode, grid, coords, size)
        dense = grid.conv_transpose if mode == "generative" else grid.conv
        expected += [sites, grid.read(*dense(feats, coords, weight, groups), sites) + bias]
    assert_agree(run(feats, coords.long()), expected, 1e-6)


ODD_SITES = {
    "none": lambda: voxel_coords(0),
    "one": lambda: voxel_coords(1),
    "duplicates": lambda: voxel_coords(200)[torch.randint(200, (600,))],
    "far apart": lambda: (
        voxel_coords(300) + torch.randint(2, (300, 4)) * torch.tensor([9, 10**6, 10**5, 10**5])
    ),
}


@pytest.mark.filterwarnings("ignore:A sparse tensor has")
@pytest.mark.parametrize("kind", ODD_SITES)
def test_odd_sites_give_what_the_kernels_give(convolutions, kind):
    run, ops, *_ = convolutions
    coords = ODD_SITES[kind]().long()
    feats = torch.randn(len(coords), 4)
    assert_agree(run(feats, coords), ops(feats, coords), 1e-6)


@pytest.mark.parametrize(
    ("site", "rule"),
    [
        ([-1, 0, 0, 0], "batch ids of at least 0"),
        ([0, 2**32, 0, 0], "coords must fit int32"),
        ([0, 2**30, 0, 0], "output coordinate is beyond int32"),
        ([0, 2**21, 2**21, 2**21], "under 2.62 cells"),
    ],
)
def test_sites_beyond_the_limits_fail_in_the_runtime(convolutions, site, rule):
    with pytest.raises(Exception, match=rule):
        convolutions[0](torch.ones(2, 4), torch.tensor([[0, 0, 0, 0], site]))


def test_pooling_and_convolution_in_float16():
    weight = torch.randn(1, 1, 3, 4, 4).half()

    def ops(feats, coords):
        x = SparseTensor(feats, coords)
        pooled = sparse.MaxPool3d(3, 2)(x).feats, sparse.AvgPool3d(2)(x).feats, sparse.global_pool(x, "max")
        return *pooled, conv3d(x, weight).feats

    run = exported(ops, (torch.randn(20, 4).half(), voxel_coords(20)), ["n", "n"])
    inputs = torch.randn(400, 4).half(), voxel_coords(400, clouds=3)
    assert_agree(run(*inputs), ops(*inputs), torch.finfo(torch.float16).eps)
