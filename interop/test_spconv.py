"""One model file, run on spconv and on our layer, with spconv's state dict."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import pytest
import spconv.pytorch as original
import torch
from spconv.pytorch.utils import PointToVoxel
from torch import Tensor, nn

from points_kernels import compat, sparse
from points_kernels.compat.spconv import pytorch as ours

Build = Callable[[ModuleType], nn.Module]


@pytest.fixture(autouse=True)
def cpu_backward(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(original.ops, "get_current_stream", lambda: 0)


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
    )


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
    ],
    ids=["unet-train", "unet-eval", "detector", "pillars"],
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
