"""Whole training steps."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import points_kernels as pk
from points_kernels.models import PointNet2Segmenter, SparseUNet
from points_kernels.sparse import SparseTensor

from . import plain_torch, spconv_peer
from .harness import Job, Jobs, Run, deferred, installed, kept_bytes
from .point_jobs import sample_with_torch_fps
from .scenes import Scenes, subsets

CLASSES = 20


def _step(model: nn.Module, logits: Callable[[], Tensor], labels: Tensor, precision: str) -> Run:
    optimiser = torch.optim.SGD(model.parameters(), lr=0)  # so that every contender meets the same weights

    def run() -> Tensor:
        optimiser.zero_grad()
        with torch.autocast(labels.device.type, enabled=precision == "autocast"):
            loss = nn.functional.cross_entropy(logits(), labels)
        loss.backward()
        optimiser.step()
        return loss.detach()

    return run


def _evaluation(model: nn.Module, logits: Callable[[], Tensor], labels: Tensor, precision: str) -> Run:
    model.eval()

    def run() -> Tensor:
        with torch.no_grad(), torch.autocast(labels.device.type, enabled=precision == "autocast"):
            return nn.functional.cross_entropy(logits(), labels)

    return run


def unet(scenes: Scenes, precision: str, *, training: bool = True) -> Job:
    coords, step = scenes.voxels["sweep"], _step if training else _evaluation
    feats = torch.randn(len(coords), 4).to(scenes.device)
    labels = torch.randint(CLASSES, coords.shape[:1]).to(scenes.device)
    model = SparseUNet(4, CLASSES).to(scenes.device)

    def with_spconv(spconv: ModuleType) -> Run:
        twin, grid = spconv_peer.unet_like(spconv, model), spconv_peer.on_grid(coords)
        return step(twin, lambda: twin(spconv.SparseConvTensor(feats, *grid, 1)), labels, precision)

    peers = {"plain torch": step(model, lambda: plain_torch.unet(model, feats, coords), labels, precision)}
    peers |= spconv_peer.peers(scenes.device, with_spconv, float32=precision != "autocast")
    ours = step(model, lambda: model(SparseTensor(feats, coords)), labels, precision)
    return Job(ours, peers, partial(torch.testing.assert_close, rtol=1e-3, atol=0), tf32=precision == "TF32")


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


def _rooms(scenes: Scenes) -> tuple[Tensor, Tensor]:
    """Points and labels."""
    xyz = subsets(scenes.room, 8, 4096)
    return xyz, torch.randint(CLASSES, xyz.shape[:2]).to(scenes.device)


def _pointnet(scenes: Scenes, precision: str) -> Job:
    model, (xyz, labels) = _PointNet2().to(scenes.device), _rooms(scenes)

    def step_on(ops: Any) -> Run:
        return _step(model, lambda: model(ops, xyz), labels, precision)

    def with_torch_fps(torch_fps: ModuleType) -> Run:
        sampler = {"furthest_point_sample": partial(sample_with_torch_fps, torch_fps)}
        return step_on(SimpleNamespace(**vars(plain_torch) | sampler))

    peers = {}
    if xyz.is_cuda:
        peers["plain torch"] = step_on(plain_torch)
    if xyz.is_cuda and installed("torch_fps"):
        peers["plain torch with torch-fps"] = deferred("torch_fps", with_torch_fps)
    if installed("torch_points_kernels"):
        peers["torch-points-kernels"] = deferred("torch_points_kernels", step_on)
    # Loosely, since torch-points-kernels samples at random.
    agree = partial(torch.testing.assert_close, rtol=0.02, atol=0)
    return Job(step_on(pk), peers, agree, tf32=precision == "TF32")


def _through_torchs_layers(model: nn.Module) -> nn.Module:
    """A copy whose norms have a hook, for which the fused layers step aside."""
    twin = copy.deepcopy(model)
    for module in twin.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.register_forward_hook(lambda *_: None)
    return twin


def segmenter(scenes: Scenes, precision: str, *, training: bool = True) -> Job:
    model, (xyz, labels) = PointNet2Segmenter(3, CLASSES).to(scenes.device), _rooms(scenes)
    step = _step if training else _evaluation
    ours, theirs = (
        step(each, partial(each, xyz, xyz.mT), labels, precision)
        for each in (model, _through_torchs_layers(model))
    )
    agree = partial(torch.testing.assert_close, rtol=1e-3, atol=0)
    return Job(ours, {"torch's layers on our searches": theirs}, agree, tf32=precision == "TF32")


def segmenter_memory(scenes: Scenes) -> float:
    """What the forward pass keeps for backward, over what torch's layers keep."""
    model, (xyz, _) = PointNet2Segmenter(3, CLASSES).to(scenes.device), _rooms(scenes)
    ours, theirs = (kept_bytes(partial(each, xyz, xyz.mT)) for each in (model, _through_torchs_layers(model)))
    return ours / theirs


def jobs(scenes: Scenes) -> Jobs:
    precisions = ("autocast", "TF32", "float32") if scenes.device.type == "cuda" else ("float32",)
    for precision in precisions:
        yield f"SparseUNet training step, sweep, maps included, {precision}", partial(unet, scenes, precision)
        inference = partial(unet, scenes, precision, training=False)
        yield f"SparseUNet inference, sweep, maps included, {precision}", inference
    for precision in precisions:
        yield f"PointNet2Segmenter training step, 8x4096, {precision}", partial(segmenter, scenes, precision)
        inference = partial(segmenter, scenes, precision, training=False)
        yield f"PointNet2Segmenter inference, 8x4096, {precision}", inference
        yield f"PointNet++ training step, 8x4096, {precision}", partial(_pointnet, scenes, precision)
