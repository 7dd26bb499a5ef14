"""Whole training steps."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

import points_kernels as pk
from points_kernels.models import SparseUNet
from points_kernels.sparse import SparseTensor

from . import plain_torch
from .harness import Job, optional
from .scenes import Scenes, subsets

CLASSES = 20


def _step(model: nn.Module, logits: Callable[[], Tensor], labels: Tensor) -> Callable[[], Tensor]:
    optimiser = torch.optim.SGD(model.parameters(), lr=0)  # so that every contender meets the same weights

    def run() -> Tensor:
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(logits(), labels)
        loss.backward()
        optimiser.step()
        return loss.detach()

    return run


def _unet(xyz: Tensor) -> Job:
    coords = pk.voxelize(xyz, 0.05).coords
    feats, labels = (
        torch.randn(len(coords), 4).to(xyz),
        torch.randint(CLASSES, coords.shape[:1]).to(xyz.device),
    )
    model = SparseUNet(4, CLASSES).to(xyz.device)
    return Job(
        "SparseUNet training step, sweep, maps included",
        _step(model, lambda: model(SparseTensor(feats, coords)), labels),
        {"plain torch": _step(model, lambda: plain_torch.unet(model, feats, coords), labels)},
        partial(torch.testing.assert_close, rtol=1e-3, atol=0),
    )


def _mlp(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for narrow, wide in pairwise(widths):
        layers += [nn.Conv2d(narrow, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class _PointNet2(nn.Module):
    """The usual single-scale segmenter, written against whichever library `ops` is."""

    LEVELS = ((1024, 0.1), (256, 0.2), (64, 0.4), (16, 0.8))

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            _mlp(3 + c, w, w, 2 * w) for c, w in ((3, 32), (64, 64), (128, 128), (256, 256))
        )
        self.up = nn.ModuleList(_mlp(c, w, w) for c, w in ((768, 256), (384, 256), (320, 128), (131, 128)))
        self.head = nn.Conv1d(128, CLASSES, 1)

    def forward(self, ops: Any, xyz: Tensor) -> Tensor:
        features, skips = xyz.mT.contiguous(), []
        for mlp, (npoint, radius) in zip(self.down, self.LEVELS, strict=True):
            skips.append((xyz, features))
            centres = xyz.gather(
                1, ops.furthest_point_sample(xyz, npoint)[..., None].expand(-1, -1, 3).long()
            )
            idx = ops.ball_query(radius, 32, xyz, centres)[0]
            offsets = ops.grouping_operation(xyz.mT.contiguous(), idx) - centres.mT[..., None]
            xyz, features = (
                centres,
                mlp(torch.cat([offsets, ops.grouping_operation(features, idx)], 1)).amax(3),
            )
        for mlp, (fine, skip) in zip(self.up, reversed(skips), strict=True):
            dist, idx = ops.three_nn(fine, xyz)
            weight = nn.functional.normalize(1 / (dist + 1e-8), p=1, dim=2)
            carried = ops.three_interpolate(features, idx, weight)
            xyz, features = fine, mlp(torch.cat([carried, skip], 1)[..., None])[..., 0]
        return self.head(features)


def _pointnet(xyz: Tensor) -> Job:
    model, labels = _PointNet2().to(xyz.device), torch.randint(CLASSES, xyz.shape[:2]).to(xyz.device)
    peers = {}
    if original := optional("torch_points_kernels"):
        peers["torch-points-kernels"] = _step(model, lambda: model(original, xyz), labels)
    agree = partial(torch.testing.assert_close, rtol=0.02, atol=0)  # the peer samples at random
    return Job("PointNet++ training step, 8x4096", _step(model, lambda: model(pk, xyz), labels), peers, agree)


def jobs(scenes: Scenes) -> Iterator[Job]:
    yield _unet(scenes.sweep)
    yield _pointnet(subsets(scenes.room, 8, 4096))
