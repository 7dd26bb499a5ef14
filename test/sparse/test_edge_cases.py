"""Sparse layers on odd kernels and strides, on extreme coordinates, and on no sites at all."""

import pytest
import torch

from points_kernels import sparse
from points_kernels.sparse import Conv3d, SparseTensor, conv3d, conv_transpose3d
from support.clouds import assert_equal, voxel_coords
from support.dense_reference import assert_matches_dense


def on_x_axis(*xs):
    return torch.tensor([[0, x, 0, 0] for x in xs], dtype=torch.int32)


def ones_at(coords, device, stride=1):
    return SparseTensor(torch.ones(len(coords), 1, device=device), coords.to(device), stride)


def test_every_layer_accepts_a_tensor_pruned_to_nothing(device):
    feats = torch.rand(9, 64, device=device, requires_grad=True)
    x = sparse.prune(SparseTensor(feats, voxel_coords(9).to(device)), feats[:, 0] < 0)
    net = torch.nn.Sequential(
        Conv3d(64, 8),
        sparse.BatchNorm(8),
        sparse.MaxPool3d(2),
        sparse.GroupNorm(2, 8),
        sparse.ConvTranspose3d(8, 8, 2, 2, generative=True),
    ).to(device)
    pooled = sparse.global_pool(net(x), batch_size=2)
    pooled.sum().backward()
    assert_equal(pooled, torch.zeros(2, 8))
    assert not any(tensor.grad.any() for tensor in (feats, *net.parameters()))


def test_a_strided_convolution_keeps_negative_sites_and_the_last_plane(device):
    assert_matches_dense(device, "plain", (3, 2, 1, 1), coords=on_x_axis(-3, 7))


def test_densifying_leaves_the_coordinates_alone(device):
    x = ones_at(on_x_axis(5, 7), device)
    assert sparse.to_dense(x, (3, 1, 1), origin=(5, 0, 0)).flatten().tolist() == [1, 0, 1]
    assert_equal(x.coords, on_x_axis(5, 7))


def test_a_few_points_spread_far_need_no_table_size(device):
    x, _ = SparseTensor.from_points(
        (torch.rand(1000, 3) * 200).to(device), torch.ones(1000, 1).to(device), 0.2
    )
    for _ in range(4):
        x = conv3d(x, torch.ones(2, 2, 2, 1, 1, device=device), stride=2)
    assert x.feats.sum() == 1000


@pytest.mark.parametrize(
    ("coords", "size", "options", "expected"),
    [
        pytest.param(on_x_axis(0, 2), 3, {"dilation": 2}, [2, 2], id="dilation"),
        pytest.param(torch.ones(1, 2, 2, 2).nonzero(), 2, {"stride": 2}, [8], id="even kernel on a block"),
        pytest.param(on_x_axis(0), 2, {}, [1], id="even kernel on one voxel"),
        pytest.param(on_x_axis(0, 1, 2), 1, {"stride": 2}, [1, 1], id="size 1 with a stride"),
    ],
)
def test_kernel_shapes(device, coords, size, options, expected):
    out = conv3d(ones_at(coords, device), torch.ones(size, size, size, 1, 1, device=device), **options)
    assert out.feats.flatten().tolist() == expected


@pytest.mark.parametrize("size", [4, 5])
def test_wider_kernels_expand(device, size):
    assert_matches_dense(device, "expand", (size, 2, 1, 1), coords=voxel_coords(20))


def test_upsampling_returns_to_an_anisotropic_stride(device):
    x, weight = ones_at(voxel_coords(40), device), torch.ones(3, 3, 3, 1, 1, device=device)
    for stride in (2, 2, 2), (2, 2, 1), (2, 2, 1):
        x = conv3d(x, weight, stride=stride)
    back = conv_transpose3d(conv3d(x, weight, stride=2), weight, stride=2)
    assert back.stride == (8, 8, 2)
    assert_equal(back.coords, x.coords.cpu())


def test_the_last_voxel_of_int32_has_all_eight_children(device):
    x = ones_at(torch.tensor([[0, *[2**30 - 1] * 3]]), device, stride=2)
    out = conv_transpose3d(x, torch.ones(2, 2, 2, 1, 1, device=device), stride=2, generative=True)
    assert out.coords[:, 1:].tolist() == (torch.ones(2, 2, 2).nonzero() + 2**31 - 2).tolist()
