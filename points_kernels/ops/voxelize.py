"""Voxelisation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.checks import Checker
from .._core.dtypes import POSITIONS, widen_positions
from .._core.library import define, dynamic_size
from .._core.torch_internals import is_eager, is_jit_tracing

PerAxis = float | Sequence[float] | Tensor


class Voxels(NamedTuple):
    """What `voxelize` returns: the `V` voxels that `N` points occupy."""

    coords: Tensor
    """int32 `[V, 4]`: each voxel's cloud id, x, y and z. The rows are sorted in that order."""
    inverse: Tensor
    """int64 `[N]`: each point's voxel, or -1 for a point that is not finite."""
    first: Tensor
    """int64 `[V]`: the lowest index among each voxel's points."""
    counts: Tensor
    """int64 `[V]`: each voxel's number of points."""


def _fake_voxels(points: Tensor) -> tuple[Tensor, ...]:
    voxels = dynamic_size()
    vectors = (points.new_empty(length, dtype=torch.int64) for length in (points.shape[0], voxels, voxels))
    return points.new_empty(voxels, 4, dtype=torch.int32), *vectors


@define(
    "voxelize(Tensor points, Tensor? batch, float[] size, float[] origin) -> (Tensor, Tensor, Tensor, Tensor)"
)
def _voxelize(
    points: Tensor, batch: Tensor | None, size: list[float], origin: list[float]
) -> tuple[Tensor, ...]:
    return _fake_voxels(points)


@define(
    "voxelize_on_grid(Tensor points, Tensor? batch, Tensor size, Tensor origin)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
def _voxelize_on_grid(
    points: Tensor, batch: Tensor | None, size: Tensor, origin: Tensor
) -> tuple[Tensor, ...]:
    """For a traced program, which cannot read a tensor's values until it runs."""
    return _fake_voxels(points)


@torch.library.impl("points_kernels::voxelize_on_grid", "default")
def _read_grid(points: Tensor, batch: Tensor | None, size: Tensor, origin: Tensor) -> tuple[Tensor, ...]:
    for name, axes in (("size", size), ("origin", origin)):
        if axes.shape != (3,) or axes.is_complex():
            raise ValueError(f"voxelize: {name} must be 3 real numbers, got {axes.dtype} {list(axes.shape)}")
    return _voxelize(points, batch, size.tolist(), origin.tolist())


def _is_traced(value: Any) -> bool:
    """Whether a program is being traced, and `value` is among its data. The compiler counts NumPy's too."""
    if not (torch.compiler.is_compiling() or is_jit_tracing()):
        return False
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, Tensor | np.ndarray) for item in items)


def _stays_a_tensor(value: Any) -> bool:
    """Whether reading `value` into Python would cut it off from a trace or from its derivative."""
    items = value if isinstance(value, list | tuple) else [value]
    tensors = [item for item in items if isinstance(item, Tensor)]
    return _is_traced(value) or any(tensor.requires_grad or not is_eager() for tensor in tensors)


def _traced_axes(check: Checker, name: str, value: Any) -> Tensor:
    if isinstance(value, list | tuple):
        value = torch.stack([torch.as_tensor(item, dtype=torch.float64).cpu() for item in value])
    axes = Checker(check.op).tensor(name, torch.as_tensor(value), POSITIONS, (3,), (1,), ())
    check.contents(axes.isfinite(), f"{name} must be finite", axes.tolist)
    return axes.double().expand(3)


def grid_tensors(check: Checker, voxel_size: PerAxis, origin: PerAxis | None) -> tuple[Tensor, Tensor]:
    """The checked size and origin, each as float64 `[3]`, on the device that it came from."""
    if _stays_a_tensor(voxel_size):
        size = _traced_axes(check, "voxel_size", voxel_size)
        check.contents(size > 0, "voxel_size must be above 0", size.tolist)
    else:
        size = torch.tensor(check.lengths("voxel_size", voxel_size), dtype=torch.float64)
    if _stays_a_tensor(origin):
        return size, _traced_axes(check, "origin", origin)
    return size, torch.tensor(check.reals("origin", 0 if origin is None else origin), dtype=torch.float64)


def voxelize(
    points: Tensor, voxel_size: PerAxis, *, batch: Tensor | None = None, origin: PerAxis | None = None
) -> Voxels:
    """Groups points by the cell `floor((point - origin) / voxel_size)`, computed in float64.

    Args:
        points: Packed positions `[N, 3]`.
        voxel_size: The length of a voxel's edge, or three lengths for x, y and z.
        batch: The points' ascending cloud ids `[N]`. Points of different clouds never share a voxel.
        origin: The corner of cell (0, 0, 0), which is zero by default. Cell numbers must fit int32, so pass
            an origin near the points if they are in map coordinates.

    Returns:
        `Voxels(coords, inverse, first, counts)`.

    Example:
        >>> voxels = voxelize(torch.tensor([[0.9, 0, 0], [-0.1, 0, 0], [0.6, 0, 0]]), 0.5)
        >>> voxels.coords.tolist(), voxels.inverse.tolist()
        ([[0, -1, 0, 0], [0, 1, 0, 0]], [1, 0, 1])
    """
    check = Checker("voxelize")
    [points] = widen_positions(check.tensor("points", points, POSITIONS, ("N", 3)))
    batch = check.batch("batch", batch, points)
    if _is_traced(voxel_size) or _is_traced(origin):
        return Voxels(*_voxelize_on_grid(points, batch, *grid_tensors(check, voxel_size, origin)))
    size = check.lengths("voxel_size", voxel_size)
    corner = check.reals("origin", 0 if origin is None else origin)
    return Voxels(*_voxelize(points, batch, size, corner))
