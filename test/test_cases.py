"""Inputs on which other point-cloud libraries crashed or gave wrong answers, at the sizes that did it."""

import math
import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional

import points_kernels as pk
from points_kernels import sparse
from points_kernels.sparse import Conv3d, SparseTensor, conv3d, conv_transpose3d
from support import oracles
from support.clouds import assert_equal, voxel_coords
from support.dense_reference import assert_matches_dense


def on_x_axis(*xs):
    return torch.tensor([[0, x, 0, 0] for x in xs], dtype=torch.int32)


def ones_at(coords, device, stride=1):
    return SparseTensor(torch.ones(len(coords), 1, device=device), coords.to(device), stride)


def test_half_convolution_of_a_large_scan_has_finite_gradients():
    x, _ = SparseTensor.from_points(torch.rand(100_000, 3) * 10, torch.randn(100_000, 4).half(), 0.2)
    conv = Conv3d(4, 8).half()
    conv(x).feats.float().square().mean().backward()
    assert all(
        p.grad.dtype == torch.float16 and p.grad.isfinite().all() and p.grad.any() for p in conv.parameters()
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_agrees_in_training_evaluation_and_float64(device, dtype):
    x, conv = SparseTensor(torch.rand(60, 4), voxel_coords(60)).to(device), Conv3d(4, 8).to(device)
    with torch.autocast(device.type, dtype):
        trained = conv(x).feats
        with torch.inference_mode():
            evaluated = conv.eval()(x).feats
        exact = conv.double()(x.to(torch.float64)).feats
    assert_equal(evaluated, trained.cpu())
    torch.testing.assert_close(trained.double(), exact, rtol=0, atol=2 * torch.finfo(dtype).eps)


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


def test_balls_in_an_empty_support_are_empty(device):
    for found in pk.ball_query(0.8, 16, torch.rand(0, 3).to(device), torch.rand(2000, 3).to(device)):
        assert found.shape == (2000, 16) and (found == -1).all()


def test_a_strided_convolution_keeps_negative_sites_and_the_last_plane(device):
    assert_matches_dense(device, "plain", (3, 2, 1, 1), coords=on_x_axis(-3, 7))


def test_densifying_leaves_the_coordinates_alone(device):
    x = ones_at(on_x_axis(5, 7), device)
    assert sparse.to_dense(x, (3, 1, 1), origin=(5, 0, 0)).flatten().tolist() == [1, 0, 1]
    assert_equal(x.coords, on_x_axis(5, 7))


def test_many_duplicates_give_one_warning_and_the_same_result_every_run():
    coords = functional.pad((torch.rand(100_000, 3) * 20).int(), (1, 0))
    feats, conv = torch.randn(100_000, 2), Conv3d(2, 2)
    sites, first, inverse = map(torch.from_numpy, np.unique(coords, True, True, axis=0))
    expected = conv(SparseTensor(feats[first], sites)).feats[inverse.flatten()]
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"{100_000 - len(sites)} duplicate coordinates") as caught:
            x = SparseTensor(feats, coords)
            assert_equal(conv(x).feats, expected)
            conv(x)
        assert len(caught) == 1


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


def test_a_large_cloud_gives_the_same_bits_every_time_alone_or_in_a_batch():
    clouds = [SparseTensor(torch.randn(10_000, 4), voxel_coords(10_000, 100, 1)) for _ in range(2)]
    conv = Conv3d(4, 32, 3, 2).eval()
    alone = conv(clouds[0])
    for _ in range(20):
        joined = conv(sparse.collate(clouds))
        own = joined.coords[:, 0] == 0
        assert torch.equal(joined.coords[own], alone.coords) and torch.equal(joined.feats[own], alone.feats)


@pytest.mark.parametrize("sort", [False, True])
def test_a_full_ball_favours_no_quadrant(device, sort):
    x, y = functional.pad(torch.rand(512, 2), (0, 1)), torch.tensor([[0.5, 0.5, 0]])
    idx = pk.ball_query(0.5, 128, x.to(device), y.to(device), sort=sort).idx
    assert_equal(idx, oracles.search(x, y, 128, 0.5, sort)[0])


def test_a_detectors_grid_keeps_every_point_in_range(device):
    points = (torch.rand(3000, 3) * torch.tensor([104, 104, 11]) - torch.tensor([52, 52, 3])).double()
    low, size = np.array([-51.2, -51.2, -2]), np.array([0.1, 0.1, 0.2])
    cells = np.floor((points.numpy() - low) / size)
    inside = ((cells >= 0) & (cells < [1024, 1024, 30])).all(1)
    layer = pickle.loads(pickle.dumps(pk.nn.Voxelization(size, [*low, 51.2, 51.2, 4], 5)))
    _, coords, counts = layer(points.to(device))
    assert counts.sum() == inside.sum()
    assert sorted(coords.flip(1).tolist()) == np.unique(cells[inside], axis=0).tolist()


def test_sampling_treats_the_origin_like_anywhere_else(device):
    cloud = (torch.randint(-64, 64, (300, 3)) / 2**12).to(device)  # shifts without rounding
    assert_equal(pk.furthest_point_sample(cloud, 40), pk.furthest_point_sample(cloud + 8, 40).cpu())


def test_more_than_a_hundred_neighbours(device):
    x, y = torch.rand(2048, 3), torch.rand(512, 3)
    assert_equal(pk.knn(x.to(device), y.to(device), 101).idx, oracles.search(x, y, 101)[0])


@pytest.mark.parametrize("radius", [100, math.inf])
def test_one_slot_holds_one_neighbour(device, radius):
    corners = torch.ones(2, 2, 1).nonzero().to(device)
    assert pk.ball_query(radius, 1, corners, corners).idx.tolist() == [[0]] * 4


BATCHED = {
    "furthest_point_sample": lambda p, b: pk.furthest_point_sample(p, 1, batch=b),
    "knn": lambda p, b: pk.knn(p, p, 1, batch_x=b, batch_y=b),
    "ball_query": lambda p, b: pk.ball_query(1, 1, p, p, batch_x=b, batch_y=b),
    "radius_search": lambda p, b: pk.radius_search(p, p, 1, batch_x=b, batch_y=b),
    "knn_interpolate": lambda p, b: pk.knn_interpolate(p, p, p, batch_x=b, batch_y=b),
    "voxelize": lambda p, b: pk.voxelize(p, 1, batch=b),
    "chamfer_dist": lambda p, b: pk.chamfer_dist(p, p, batch1=b, batch2=b),
    "region_grow": lambda p, b: pk.region_grow(p, p[:, 0].long(), b),
    "instance_iou": lambda p, b: pk.instance_iou([], p[:, 0].long(), b),
    "from_points": lambda p, b: SparseTensor.from_points(p, p, 1, b),
    "devoxelize": lambda p, b: sparse.devoxelize(ones_at(on_x_axis(0), "cpu"), p, 1, b),
}


@pytest.mark.parametrize("batch", [[0, 0, 0, 0], [-1, 0, 0], [0, 1, 0]], ids=["long", "negative", "unsorted"])
@pytest.mark.parametrize("name", BATCHED)
def test_every_op_refuses_a_bad_batch_vector(name, batch):
    with pytest.raises(ValueError, match="batch"):
        BATCHED[name](torch.rand(3, 3), torch.tensor(batch))


@pytest.mark.parametrize(
    "layer",
    [
        Conv3d(1, 1),
        sparse.ConvTranspose3d(1, 1),
        sparse.Linear(1, 1),
        sparse.BatchNorm(1),
        sparse.GroupNorm(1, 1),
        sparse.InstanceNorm(1, affine=True),
        sparse.LayerNorm(1),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_layer_on_another_device_is_refused(layer):
    with pytest.raises(ValueError, match="device"):
        layer.to("meta")(ones_at(on_x_axis(0, 1), "cpu"))
