"""Converted weights give the native layers the other libraries' results."""

import itertools

import pytest
import torch

from compat.dialects import random_tensor, sites_of
from points_kernels import compat
from points_kernels.compat.spconv import pytorch as spconv
from points_kernels.sparse import SparseTensor, conv3d
from support.clouds import assert_equal, voxel_coords


@pytest.mark.parametrize(
    ("size", "stride"), [(1, 1), (3, 1), ((5, 1, 3), 1), ((3, 4, 1), 1), (2, 2)], ids=str
)
def test_torchsparse(size, stride):
    x, layer = (
        random_tensor(compat.torchsparse_legacy),
        compat.torchsparse_legacy.nn.Conv3d(3, 3, size, stride),
    )
    # Small integers sum exactly in any order. A size-1 layer is torch's matmul, whose order varies by CPU.
    x.F = torch.randint_like(x.F, -99, 100)
    layer.kernel.data = torch.randint_like(layer.kernel, -99, 100)
    weight = compat.weight_from_torchsparse(layer.kernel, size)
    assert_equal(conv3d(SparseTensor(x.F, sites_of(x)), weight, stride=stride).feats, layer(x).F)


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), ((3, 1, 5), 1), (2, 2)], ids=str)
def test_spconv(size, stride):
    x = SparseTensor(torch.randn(80, 3), voxel_coords(80, 4) + torch.tensor([0, 9, 9, 9]))
    layer = spconv.SparseConv3d(3, 3, size, stride)
    theirs = layer(spconv.SparseConvTensor(x.feats, x.coords, [20] * 3, 2))
    weight = compat.weight_from_spconv(layer.weight, stride)
    ours = conv3d(x, weight, layer.bias, stride, padding=0, expand=not layer.conv1x1)
    assert_equal(ours.coords, theirs.indices)
    torch.testing.assert_close(ours.feats, theirs.features)


def test_minkowski_runs_x_fastest_even_in_even_kernels():
    kernel = torch.randn(24, 2, 5)
    weight = compat.weight_from_minkowski(kernel, (2, 3, 4))
    for x, y, z in itertools.product(range(2), range(3), range(4)):
        assert_equal(weight[x, y, z], kernel[x + 2 * (y + 3 * z)])
    assert_equal(compat.weight_from_minkowski(kernel[0], 1)[0, 0, 0], kernel[0])


def test_bad_input():
    with pytest.raises(ValueError, match="pass stride="):
        compat.weight_from_spconv(torch.ones(4, 1, 1, 1, 4))
    with pytest.raises(ValueError, match=r"kernel must have shape \[27, Cin, Cout\], got \[8, 4, 4\]"):
        compat.weight_from_torchsparse(torch.ones(8, 4, 4), 3)
