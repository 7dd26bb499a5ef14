"""Whole training steps."""

import copy
from collections.abc import Callable, Iterator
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
from .harness import Job, Jobs, Peer, Run, best_times, in_torch, kept_bytes
from .point_jobs import sample_with_torch_fps
from .scenes import SWEEPS, Scenes, subsets

CLASSES = 20
CENTRES = (1024, 256, 64, 16)  # of PointNet++'s levels

_same_loss = partial(torch.testing.assert_close, rtol=1e-3, atol=0)


def _autocast(device: torch.device, precision: str) -> torch.autocast:
    dtype = {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(precision)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def _step(model: nn.Module, logits: Callable[[], Tensor], labels: Tensor, precision: str) -> Run:
    optimiser = torch.optim.SGD(model.parameters(), lr=0)  # so that every contender meets the same weights

    def run() -> Tensor:
        optimiser.zero_grad()
        with _autocast(labels.device, precision):
            loss = nn.functional.cross_entropy(logits(), labels)
        loss.backward()
        optimiser.step()
        return loss.detach()

    return run


def _evaluation(model: nn.Module, logits: Callable[[], Tensor], labels: Tensor, precision: str) -> Run:
    model.eval()

    def run() -> Tensor:
        with torch.no_grad(), _autocast(labels.device, precision):
            return nn.functional.cross_entropy(logits(), labels)

    return run


def _unet_and_data(scenes: Scenes, scene: str) -> tuple[SparseUNet, Tensor, Tensor, Tensor]:
    """A model, features, coordinates and labels."""
    coords = scenes.coords(scene)
    feats = torch.randn(len(coords), 4).to(scenes.device)
    labels = torch.randint(CLASSES, coords.shape[:1]).to(scenes.device)
    return SparseUNet(4, CLASSES).to(scenes.device), feats, coords, labels


def _unet(scenes: Scenes, scene: str, precision: str, *, training: bool) -> Job:
    (model, feats, coords, labels), step = _unet_and_data(scenes, scene), _step if training else _evaluation

    def with_spconv(spconv: ModuleType) -> Run:
        twin, grid, inputs = spconv_peer.unet_like(spconv, model), spconv_peer.on_grid(coords), feats
        if precision == "float16" and not training:  # where its layers ignore autocast
            twin, inputs = twin.half(), feats.half()
        return step(twin, lambda: twin(spconv.SparseConvTensor(inputs, *grid)), labels, precision)

    plain = step(model, lambda: plain_torch.unet(model, feats, coords), labels, precision)
    peers = {"plain torch": in_torch(plain, convolves_by_products=True)}
    peers |= spconv_peer.peers(with_spconv, precision)
    ours = step(model, lambda: model(SparseTensor(feats, coords)), labels, precision)
    return Job(ours, peers, _same_loss, tf32=precision != "full float32")


def unet_on_built_maps(scenes: Scenes, precision: str, *, training: bool) -> Job:
    """After its first call, it never waits for the GPU."""
    (model, feats, coords, labels), step = _unet_and_data(scenes, "sweep"), _step if training else _evaluation
    return Job(step(model, partial(model, SparseTensor(feats, coords)), labels, precision), {}, _same_loss)


def _mlp(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for narrow, wide in pairwise(widths):
        layers += [nn.Conv2d(narrow, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class _PointNet2(nn.Module):
    """The usual single-scale segmenter, written against whichever library `ops` is."""

    def __init__(self, npoints: list[int]) -> None:
        super().__init__()
        self.levels = list(zip(npoints, (0.1, 0.2, 0.4, 0.8), strict=True))
        self.down = nn.ModuleList(
            _mlp(3 + c, w, w, 2 * w) for c, w in ((3, 32), (64, 64), (128, 128), (256, 256))
        )
        self.up = nn.ModuleList(_mlp(c, w, w) for c, w in ((768, 256), (384, 256), (320, 128), (131, 128)))
        self.head = nn.Conv1d(128, CLASSES, 1)

    def forward(self, ops: Any, xyz: Tensor) -> Tensor:
        features, skips = xyz.mT.contiguous(), []
        for mlp, (npoint, radius) in zip(self.down, self.levels, strict=True):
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


def _npoints(scenes: Scenes) -> list[int]:
    return [scenes.count(npoint, least=32) for npoint in CENTRES]


def _rooms(scenes: Scenes) -> tuple[Tensor, Tensor]:
    """Points and labels."""
    xyz = subsets(scenes.room, scenes.count(8), scenes.count(4096, least=512))
    return xyz, torch.randint(CLASSES, xyz.shape[:2]).to(scenes.device)


def _pointnet(scenes: Scenes, precision: str) -> Job:
    model, (xyz, labels) = _PointNet2(_npoints(scenes)).to(scenes.device), _rooms(scenes)

    def step_on(ops: Any) -> Run:
        return _step(model, lambda: model(ops, xyz), labels, precision)

    def with_torch_fps(torch_fps: ModuleType) -> Run:
        sampler = {"furthest_point_sample": partial(sample_with_torch_fps, torch_fps)}
        return step_on(SimpleNamespace(**vars(plain_torch) | sampler))

    peers = {
        "plain torch": in_torch(step_on(plain_torch), only_on="cuda"),
        "plain torch with torch-fps": Peer("torch_fps", with_torch_fps, only_on="cuda"),
        "torch-points-kernels": Peer("torch_points_kernels", step_on),
    }
    # Loosely, since torch-points-kernels samples at random.
    agree = partial(torch.testing.assert_close, rtol=0.02, atol=0)
    return Job(step_on(pk), peers, agree)


def _through_torchs_layers(model: nn.Module) -> nn.Module:
    """A copy whose norms have a hook, for which the fused layers step aside."""
    twin = copy.deepcopy(model)
    for module in twin.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.register_forward_hook(lambda *_: None)
    return twin


def segmenter(scenes: Scenes, precision: str, *, training: bool = True) -> Job:
    model = PointNet2Segmenter(3, CLASSES, npoints=_npoints(scenes)).to(scenes.device)
    (xyz, labels), step = _rooms(scenes), _step if training else _evaluation
    ours, theirs = (
        step(each, partial(each, xyz, xyz.mT), labels, precision)
        for each in (model, _through_torchs_layers(model))
    )
    return Job(ours, {"torch's layers on our searches": in_torch(theirs)}, _same_loss)


def segmenter_memory(scenes: Scenes) -> float:
    """What the forward pass keeps for backward, over what torch's layers keep."""
    model, (xyz, _) = PointNet2Segmenter(3, CLASSES).to(scenes.device), _rooms(scenes)
    ours, theirs = (kept_bytes(partial(each, xyz, xyz.mT)) for each in (model, _through_torchs_layers(model)))
    return ours / theirs


def jobs(scenes: Scenes) -> Jobs:
    for scene in ("sweep", SWEEPS) if scenes.rows_for == "cuda" else ("sweep",):
        for precision in scenes.precisions(full=scene == "sweep"):
            for what, training in (("training step", True), ("inference", False)):
                make = partial(_unet, scenes, scene, precision, training=training)
                yield f"SparseUNet {what}, {scene}, maps included, {precision}", make
    for precision in scenes.precisions():
        yield f"PointNet2Segmenter training step, 8x4096, {precision}", partial(segmenter, scenes, precision)
        inference = partial(segmenter, scenes, precision, training=False)
        yield f"PointNet2Segmenter inference, 8x4096, {precision}", inference
        yield f"PointNet++ training step, 8x4096, {precision}", partial(_pointnet, scenes, precision)


def ratios(scenes: Scenes, rounds: int) -> Iterator[tuple[str, Callable[[], float]]]:
    def gain(make: Callable[..., Job], training: bool) -> float:
        runs = {precision: make(precision, training=training).ours for precision in ("float32", "bfloat16")}
        seconds = best_times(runs, rounds, scenes.device)
        return seconds["float32"] / seconds["bfloat16"]

    networks = {
        "SparseUNet": partial(_unet, scenes, "sweep"),
        "PointNet2Segmenter": partial(segmenter, scenes),
    }
    for name, make in networks.items() if scenes.rows_for == "cpu" else ():
        for what, training in (("training step", True), ("inference", False)):
            yield f"{name} {what} time: float32 / bfloat16 autocast", partial(gain, make, training)
