"""One model file, run on spconv and on our layer, with spconv's state dict."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import pytest
import spconv.pytorch as original
import torch
from cumm import tensorview
from spconv import utils as original_utils
from spconv.pytorch import functional
from spconv.pytorch.utils import PointToVoxel, gather_features_by_pc_voxel_id
from torch import Tensor, nn

from points_kernels import compat, sparse
from points_kernels.compat.spconv import pytorch as ours

Build = Callable[[ModuleType], nn.Module]


@pytest.fixture(autouse=True)
def cpu_backward(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(original.ops, "get_current_stream", lambda: 0)


def rows_by_cloud(indices: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
    members = indices[:, 0] == torch.arange(batch_size)[:, None]
    return members.argsort(descending=True, stable=True), members.sum(1)


@pytest.fixture(autouse=True)
def without_cuda(monkeypatch: pytest.MonkeyPatch) -> None:
    """Stands in for two steps that spconv has only on CUDA, so that the layers around them run."""
    monkeypatch.setattr(original.ops, "global_pool_rearrange", rows_by_cloud)
    monkeypatch.setattr(functional, "sparse_add_hash_based", functional.sparse_add)


class UNet(nn.Module):
    """A segmenter with shared keys, inverse layers and size-1 shortcuts of equal width."""

    def __init__(self, spconv: ModuleType) -> None:
        super().__init__()

        def block(conv: nn.Module) -> nn.Module:
            return spconv.SparseSequential(conv, nn.BatchNorm1d(8), nn.ReLU())

        self.stem = block(spconv.SubMConv3d(4, 8, 5, padding=1, bias=False, indice_key="stem"))
        self.main = block(spconv.SubMConv3d(8, 8, 3, bias=False, indice_key="fine"))
        self.shortcut = block(spconv.SubMConv3d(8, 8, 1, bias=False))
        self.hourglass = spconv.SparseSequential(
            block(spconv.SparseConv3d(8, 8, 2, 2, bias=False, indice_key="halve")),
            block(spconv.SubMConv3d(8, 8, (3, 1, 3), dilation=2, bias=False)),
            block(spconv.SparseConv3d(8, 8, 3, 2, (0, 1, 1), bias=False, indice_key="quarter")),
            block(spconv.SparseInverseConv3d(8, 8, 3, "quarter", bias=False)),
            block(spconv.SparseInverseConv3d(8, 8, 2, "halve", bias=False)),
        )
        self.fuse = block(spconv.SubMConv3d(16, 8, 3, bias=False, indice_key="fine"))
        self.head = spconv.SubMConv3d(8, 5, 1, padding=1)

    def forward(self, x: Any) -> Any:
        x = self.stem(x)
        x = self.main(x) + self.shortcut(x)
        x = x.replace_feature(torch.cat([self.hourglass(x).features, x.features], dim=1))
        return self.head(self.fuse(x))


def detector(spconv: ModuleType) -> nn.Module:
    """It has biases, which spconv applies on the CPU only in training mode."""
    return spconv.SparseSequential(
        spconv.SubMConv3d(4, 6, 3),
        spconv.SparseConv3d(6, 6, 3, 2, 1),
        spconv.SparseConv3d(6, 6, (3, 2, 4), 1, (2, 0, 1), (2, 1, 1)),
        nn.ReLU(),  # spconv's CPU pooling clamps at zero
        spconv.SparseMaxPool3d(3, 2, 1),
        spconv.SparseConvTranspose3d(6, 6, (3, 2, 4), 2, (1, 0, 1)),
        spconv.SparseConv3d(6, 6, 1),
        spconv.SparseConv3d(6, 6, 1, 2),
        spconv.SparseConv3d(6, 3, (3, 1, 1), (2, 1, 1)),
    )


def pillars(spconv: ModuleType) -> nn.Module:
    return spconv.SparseSequential(
        spconv.SubMConv2d(4, 6, (3, 5)),
        spconv.SparseConv2d(6, 6, 3, 2, 1, indice_key="down"),
        spconv.SubMConv2d(6, 6, 1),
        spconv.SparseInverseConv2d(6, 6, 3, "down"),
        nn.ReLU(),
        spconv.SparseMaxPool2d(2),
        spconv.SparseConvTranspose2d(6, 3, 2, 2),
        spconv.SparseConvTranspose2d(3, 3, 3, 2, 1, (2, 3)),
    )


def sequences(spconv: ModuleType) -> nn.Module:
    return spconv.SparseSequential(
        spconv.SubMConv1d(4, 6, 5),
        spconv.SparseConv1d(6, 6, 3, 2, 1, indice_key="down", record_voxel_count=True),
        spconv.SparseInverseConv1d(6, 6, 3, "down"),
        spconv.SparseReLU(),
        spconv.SparseMaxPool1d(3, 2, record_voxel_count=True),
        spconv.SparseConvTranspose1d(6, 3, 2, 2),
    )


def branches(spconv: ModuleType) -> nn.Module:
    def fork(branch: nn.Module) -> nn.Module:
        return spconv.ConcatTable().add(branch).add(spconv.SparseIdentity())

    net = spconv.SparseSequential(
        fork(spconv.SubMConv3d(4, 4, 3)),
        spconv.JoinTable(),
        spconv.SparseBatchNorm(8),
        fork(spconv.SparseReLU()),
        spconv.AddTable(),
        spconv.modules.SparseSyncBatchNorm(8),
        spconv.RemoveGrid(),
        fork(spconv.SparseConv3d(8, 8, 3, 1, 1)),
        spconv.tables.AddTableMisaligned(),
    )
    spconv.assign_name_for_sparse_modules(net)
    return net


def random_voxels(shape: list[int]) -> tuple[Tensor, Tensor]:
    indices = (torch.rand(2, *shape) < 0.1).nonzero().int()
    return torch.randn(len(indices), 4), indices[torch.randperm(len(indices))]


def in_order(x: Any) -> tuple[Tensor, Tensor]:
    order = torch.from_numpy(np.lexsort(x.indices.numpy().T[::-1]))
    return x.indices[order], x.features[order]


@pytest.mark.parametrize(
    ("build", "shape", "training"),
    [
        (UNet, [21, 18, 16], True),
        (UNet, [21, 18, 16], False),
        (detector, [25, 18, 16], True),
        (pillars, [41, 30], True),
        (sequences, [301], True),
        (branches, [12, 11, 10], True),
    ],
    ids=["unet-train", "unet-eval", "detector", "pillars", "sequences", "branches"],
)
def test_a_checkpoint_gives_the_same_outputs_and_gradients(
    build: Build, shape: list[int], training: bool
) -> None:
    features, indices = random_voxels(shape)
    reference, model = build(original), build(ours)
    reference(original.SparseConvTensor(features, indices, shape, 2))  # moves the running statistics
    model.load_state_dict(reference.state_dict())
    expected = reference.train(training)(original.SparseConvTensor(features, indices, shape, 2))
    actual = model.train(training)(ours.SparseConvTensor(features, indices, shape, 2))

    assert actual.spatial_shape == expected.spatial_shape
    torch.testing.assert_close(in_order(actual), in_order(expected))
    torch.testing.assert_close(actual.dense(), expected.dense())
    if build is UNet:
        assert torch.equal(actual.indices, expected.indices)
    if training:
        gradients = (
            torch.autograd.grad(out.features.square().mean(), list(net.parameters()))
            for out, net in ((actual, model), (expected, reference))
        )
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("size", [1, (3, 1, 5)], ids=str)
def test_converted_weights(size: Any) -> None:
    features, indices = random_voxels([9, 9, 9])
    layer = original.SubMConv3d(4, 4, size)
    weight = compat.weight_from_spconv(layer.weight, stride=1)
    torch.testing.assert_close(
        sparse.conv3d(sparse.SparseTensor(features, indices), weight, layer.bias).feats,
        layer(original.SparseConvTensor(features, indices, [9, 9, 9], 2)).features,
    )


def test_voxel_generator() -> None:
    points, size, bounds = torch.randn(5000, 4) * 2, [0.5, 0.25, 1], [-3, -2, -1, 3, 2, 3]
    expected = PointToVoxel(size, bounds, 4, max_num_voxels=300, max_num_points_per_voxel=3)(points)
    actual = compat.spconv.utils.VoxelGeneratorV2(size, bounds, 3, 300).generate(points.numpy())
    torch.testing.assert_close([torch.from_numpy(array) for array in actual], expected, rtol=0, atol=0)


def both(shape: list[int]) -> tuple[Any, Any]:
    """One random tensor, as the original's and as ours."""
    features, indices = random_voxels(shape)
    features.requires_grad_()
    return original.SparseConvTensor(features, indices, shape, 2), ours.SparseConvTensor(
        features, indices, shape, 2
    )


def assert_same(actual: Any, expected: Any) -> None:
    assert (actual.spatial_shape, actual.batch_size) == (expected.spatial_shape, expected.batch_size)
    torch.testing.assert_close((actual.indices, actual.features), (expected.indices, expected.features))


def test_the_tensors_attributes_and_methods() -> None:
    expected, actual = both([9, 8, 7])
    assert all(hasattr(actual, name) for name in vars(expected))
    for name in (
        "benchmark",
        "benchmark_record",
        "thrust_allocator",
        "force_algo",
        "int8_scale",
        "voxel_num",
    ):
        assert getattr(actual, name) == getattr(expected, name)
    assert (actual.spatial_size, actual.is_quantized) == (expected.spatial_size, expected.is_quantized)
    assert actual.find_indice_pair("none") is expected.find_indice_pair("none")
    torch.testing.assert_close(actual.grid, expected.grid)
    for x in (actual, expected):
        x._features = x.features * 2  # noqa: SLF001
    assert_same(actual.shadow_copy().minus(), expected.shadow_copy().minus())
    grid = expected.dense(channels_first=False).relu()
    assert_same(ours.SparseConvTensor.from_dense(grid), original.SparseConvTensor.from_dense(grid))


@pytest.mark.parametrize("shape", [[90], [21, 18], [11, 9, 8]], ids=str)
def test_average_pooling(shape: list[int]) -> None:
    """spconv's has no CPU kernel. Its convolution has the same sites, and gives their sums and counts."""
    theirs, x = both(shape)
    window, ndim = (3, 2, 1), len(shape)
    summing = getattr(original, f"SparseConv{ndim}d")(5, 5, *window, bias=False)
    summing.weight.data.movedim(0, -2).copy_(torch.eye(5))
    sums = summing(theirs.replace_feature(nn.functional.pad(x.features, (0, 1), value=1)))
    expected = sums.replace_feature(sums.features[:, :4] / sums.features[:, 4:])
    actual = getattr(ours, f"SparseAvgPool{ndim}d")(*window)(x)
    assert actual.spatial_shape == expected.spatial_shape
    torch.testing.assert_close(in_order(actual), in_order(expected))


def test_global_pooling() -> None:
    theirs, x = both([9, 8, 7])
    torch.testing.assert_close(ours.SparseGlobalMaxPool()(x), original.SparseGlobalMaxPool()(theirs))
    first_channel = original.SparseGlobalAvgPool()(theirs)
    torch.testing.assert_close(ours.SparseGlobalAvgPool()(x)[:, 0], first_channel)


def test_sparse_add() -> None:
    theirs, own = zip(*(both([9, 8, 7]) for _ in range(3)), strict=True)
    actual, expected = ours.functional.sparse_add(*own), functional.sparse_add(*theirs)
    assert_same(actual, expected)
    assert_same(ours.functional.sparse_add_hash_based(*own), expected)
    leaves = [x.features for x in own]
    gradients = (torch.autograd.grad(out.features.sin().sum(), leaves) for out in (actual, expected))
    torch.testing.assert_close(*gradients)


def scan_and_grid(ndim: int) -> tuple[Tensor, list[float], list[float]]:
    """Many of the points lie within rounding of a cell's face, and the last axis spans 2.5 cells."""
    size, lows, highs = [0.1, 0.3, 0.5], [-0.7, 0, -0.25], [1.4, 1.8, 1]
    return torch.randint(-20, 40, (5000, 4)) * 0.05, size[:ndim], lows[:ndim] + highs[:ndim]


@pytest.mark.parametrize("ndim", [1, 2, 3])
@pytest.mark.parametrize("max_voxels", [15, 1000])
def test_point_to_voxel(ndim: int, max_voxels: int) -> None:
    points, size, bounds = scan_and_grid(ndim)
    reference, generator = (
        kind(size, bounds, 4, max_voxels, 5) for kind in (PointToVoxel, ours.utils.PointToVoxel)
    )
    for name in ("vsize", "grid_size", "grid_stride", "coors_range"):
        assert getattr(generator, name) == getattr(reference, name)
    actual, expected = generator.generate_voxel_with_id(points), reference.generate_voxel_with_id(points)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    torch.testing.assert_close(
        ours.utils.gather_features_by_pc_voxel_id(actual[0], actual[3], -7),
        gather_features_by_pc_voxel_id(expected[0], expected[3], -7),
    )


def test_spare_slots_hold_the_mean() -> None:
    """One voxel at a time, since spconv's CPU code carries each voxel's mean into the next one's sum."""
    arguments = [1, 1, 1], [0, 0, 0, 1, 1, 1], 4, 10, 5
    for rows in (1, 3, 7):
        points = torch.rand(rows, 4)
        expected = PointToVoxel(*arguments)(points, empty_mean=True)
        torch.testing.assert_close(ours.utils.PointToVoxel(*arguments)(points, empty_mean=True), expected)


@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_point_to_voxel_of_cumms_tensors(ndim: int) -> None:
    points, size, bounds = scan_and_grid(ndim)
    generators = [
        getattr(utils, f"Point2VoxelCPU{ndim}d")(size, bounds, 4, 100, 5)
        for utils in (compat.spconv.utils, original_utils)
    ]
    actual, expected = (
        generator.point_to_voxel(tensorview.from_numpy(points.numpy())) for generator in generators
    )
    for own, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(own.numpy(), theirs.numpy(), strict=True)
