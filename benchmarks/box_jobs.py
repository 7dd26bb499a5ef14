"""IoU, NMS and points in boxes, at a detector's sizes and at ten times those."""

import math
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from points_kernels import boxes

from .harness import Job, Jobs, Peer, Run, in_torch
from .scenes import Scenes

CAR = torch.tensor([4.2, 1.8, 1.6])
PROPOSALS_PER_CAR = 45
NMS_THRESHOLD = 0.7  # as in a two-stage detector's first stage, where the most boxes survive


def _cars_at(centres: Tensor) -> Tensor:
    count = len(centres)
    return torch.cat([centres, CAR * (0.8 + 0.4 * torch.rand(count, 3)), math.tau * torch.rand(count, 1)], 1)


def _cars(count: int, side: float) -> Tensor:
    return _cars_at(torch.rand(count, 3) * torch.tensor([side, side, 0.5]))


def _footprints(shapely: ModuleType, rows: np.ndarray) -> Any:
    x, y = np.moveaxis(np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]]) * rows[:, None, 3:5] / 2, 2, 0)
    cos, sin = np.cos(rows[:, 6:]), np.sin(rows[:, 6:])
    return shapely.polygons(np.stack([cos * x - sin * y, sin * x + cos * y], 2) + rows[:, None, :2])


def _iou_of(shapely: ModuleType, a: Any, b: Any) -> np.ndarray:
    shared = shapely.area(shapely.intersection(a, b))
    return shared / (shapely.area(a) + shapely.area(b) - shared)


def _iou(rows: int, columns: int, device: torch.device) -> Job:
    """On 50 m by 50 m, where a car's footprint meets about one in a hundred of the others."""
    a, b = _cars(rows, 50), _cars(columns, 50)

    def with_shapely(shapely: ModuleType) -> Run:
        def run() -> Tensor:  # one call over every pair would take far longer than over those that meet
            own, others = (_footprints(shapely, cars.double().numpy()) for cars in (a, b))
            row, column = shapely.STRtree(others).query(own, "intersects")
            out = np.zeros((rows, columns), np.float32)
            out[row, column] = _iou_of(shapely, own[row], others[column])
            return torch.from_numpy(out)

        return run

    def agree(ours: Tensor, theirs: Tensor) -> None:
        torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=1e-6)

    peers = {"shapely": Peer("shapely", with_shapely, only_on="cpu")}
    return Job(partial(boxes.iou_bev, a.to(device), b.to(device)), peers, agree)


def _nms(cars: int, device: torch.device) -> Job:
    """Proposals gather around cars, of which there is one to every 50 square metres."""
    count = cars * PROPOSALS_PER_CAR
    proposals = _cars(cars, math.sqrt(50 * cars)).repeat(PROPOSALS_PER_CAR, 1)
    proposals += torch.randn(count, 7) * torch.tensor([0.3, 0.3, 0.1, 0.2, 0.1, 0.1, 0.1])
    scores = torch.rand(count)

    def with_shapely(shapely: ModuleType) -> Run:
        def run() -> Tensor:
            order = np.argsort(-scores.numpy(), kind="stable")
            ranked = _footprints(shapely, proposals.double().numpy()[order])
            tree, keep = shapely.STRtree(ranked), np.ones(count, bool)
            for row in range(count):
                if keep[row]:
                    near = tree.query(ranked[row])
                    near = near[(near > row) & keep[near]]
                    keep[near] = (
                        _iou_of(shapely, ranked[row], ranked[near]).astype(np.float32) <= NMS_THRESHOLD
                    )
            return torch.from_numpy(order[keep])

        return run

    def agree(ours: Tensor, theirs: Tensor) -> None:
        torch.testing.assert_close(ours.cpu(), theirs)

    peers = {"shapely": Peer("shapely", with_shapely, only_on="cpu")}
    return Job(partial(boxes.nms, proposals.to(device), scores.to(device), NMS_THRESHOLD), peers, agree)


def _lowest_boxes_in_torch(points: Tensor, cars: Tensor) -> Tensor:
    """In parts that stay in a CPU's cache, which is several times as fast there as all pairs at once."""
    cos, sin, half = cars[:, 6].cos(), cars[:, 6].sin(), cars[:, 3:6] / 2
    found = []
    for part in points.split(2**18 // len(cars) if points.is_cpu else 2**26 // len(cars)):
        x, y, z = (part[:, axis, None] - cars[:, axis] for axis in range(3))
        inside = ((cos * x + sin * y).abs_() <= half[:, 0]) & ((cos * y - sin * x).abs_() <= half[:, 1])
        held, lowest = (inside & (z.abs_() <= half[:, 2])).max(1)
        found.append(lowest.masked_fill_(~held, -1))
    return torch.cat(found)


def _points_in_boxes(points: Tensor, count: int) -> Job:
    """The boxes stand on points of the scan, so they crowd where it is dense."""
    cars = _cars_at(points[torch.randperm(len(points))[:count]].cpu()).to(points.device)

    def agree(ours: Tensor, theirs: Tensor) -> None:  # the peer's float32 misplaces a few points on faces
        wrong = int((ours != theirs).sum())
        assert wrong <= 1e-4 * len(points), f"{wrong} points differ"

    peers = {"plain torch": in_torch(partial(_lowest_boxes_in_torch, points, cars))}
    return Job(partial(boxes.points_in_boxes, points, cars), peers, agree)


def jobs(scenes: Scenes) -> Jobs:
    for rows in (1_000, 10_000):
        yield f"Box IoU, {rows:,} x 1,000", partial(_iou, scenes.count(rows), 1_000, scenes.device)
    for cars in (200, 2_000):
        yield (
            f"Box NMS, {cars * PROPOSALS_PER_CAR:,} proposals",
            partial(_nms, scenes.count(cars), scenes.device),
        )
    yield "Points in 200 boxes, sweep", lambda: _points_in_boxes(scenes.sweep, scenes.count(200))
    yield (
        "Points in 200 boxes, ten sweeps",
        lambda: _points_in_boxes(scenes.sweep.repeat(10, 1), scenes.count(200)),
    )
