"""The demo's work: each op once, on the clock."""

import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import ball_query, furthest_point_sample, grouping_operation, knn, knn_interpolate, scatter, voxelize
from ..models import SparseUNet
from ..sparse import SparseTensor
from ._cloud import Scale

BALL_SLOTS = 256
NEIGHBOURS = 16
Z_BANDS = 4

T = TypeVar("T")


class Step(NamedTuple):
    name: str
    settings: str
    shape: list[int]
    seconds: float


class Results(NamedTuple):
    """What there is to print and to draw. Tensors are on the CPU."""

    steps: list[Step]
    picks: Tensor
    """`[M]` rows of the cloud."""
    balls: Tensor
    """`[M, BALL_SLOTS]` rows around each pick, padded with -1."""
    pick_hues: Tensor
    """`[M, 2]`: a random unit vector for each pick, to be drawn as a hue."""
    point_hues: Tensor
    """`[N, 2]`: those vectors, interpolated."""
    cells: Tensor
    """`[V, 3]` occupied voxels."""


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def run_pipeline(xyz: Tensor, scale: Scale) -> Results:
    steps = []

    def timed(name: str, settings: str, work: Callable[[], T]) -> T:
        start = _now(xyz.device)
        result = work()
        seconds = _now(xyz.device) - start
        first = result[0] if isinstance(result, tuple) else result
        assert isinstance(first, Tensor)
        steps.append(Step(name, settings, list(first.shape), seconds))
        return result

    torch.manual_seed(0)
    picks = timed("furthest_point_sample", "exact", lambda: furthest_point_sample(xyz, scale.picks))
    centres = xyz[picks]
    balls, _ = timed(
        "ball_query",
        f"radius {scale.radius:g}, nearest first",
        lambda: ball_query(scale.radius, BALL_SLOTS, xyz, centres, sort=True),
    )
    timed("knn", f"{NEIGHBOURS} nearest to every point", lambda: knn(xyz, xyz, NEIGHBOURS))
    timed("grouping_operation", "positions in each ball", lambda: grouping_operation(xyz, balls))
    pick_hues = torch.nn.functional.normalize(torch.randn(scale.picks, 2)).to(xyz.device)
    point_hues = timed(
        "knn_interpolate", "from the 3 nearest picks", lambda: knn_interpolate(pick_hues, centres, xyz)
    )
    voxels = timed("voxelize", f"voxel size {scale.voxel_size:g}", lambda: voxelize(xyz, scale.voxel_size))
    means = timed(
        "scatter", "mean position per voxel", lambda: scatter(xyz, voxels.inverse, len(voxels.counts))
    )

    # Scans need not have labels, so the task is to tell a voxel's band of z from the shape around it.
    cells = voxels.coords[:, 1:]
    labels = means[:, 2].argsort().argsort() * Z_BANDS // len(means)
    offsets = means / scale.voxel_size - cells
    model = SparseUNet(3, Z_BANDS).to(xyz.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    logits = timed(
        "SparseUNet forward",
        f"{sum(weight.numel() for weight in model.parameters()) / 1e6:.1f} M parameters",
        lambda: model(SparseTensor(offsets, voxels.coords)),
    )
    loss = torch.nn.functional.cross_entropy(logits, labels)

    def learn() -> Tensor:
        loss.backward()
        optimizer.step()
        return loss

    timed("SparseUNet backward", f"and an SGD step; loss {loss.item():.2f}", learn)
    return Results(steps, *(tensor.cpu() for tensor in (picks, balls, pick_hues, point_hues, cells)))
