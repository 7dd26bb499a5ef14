"""From sparse voxels to dense grids, and back to points."""

import math

import torch
from torch import Tensor

from .._core.checks import MAX_ROWS, Checker
from .._core.dtypes import POSITIONS, acc_dtype
from ..ops.grid import trilinear_weights
from ..ops.interpolate import interpolate
from ..ops.voxelize import PerAxis, grid_tensors, voxelize
from ..topology.kernel import ONES, BoxKernel, Size
from ..topology.sites import Sites
from ._tensor import SparseTensor, check_sparse, cloud_ids

_CORNERS = BoxKernel(size=(2, 2, 2), stride=ONES, padding=(0, 0, 0), dilation=ONES)


def to_dense(x: SparseTensor, shape: Size, origin: Size = (0, 0, 0), batch_size: int | None = None) -> Tensor:
    """The contiguous `[B, C, X, Y, Z]` grid, with zeros where there is no voxel.

    If several rows share a site, it holds the first, which is the one that a convolution reads.

    Args:
        x: The input. A voxel outside the grid is an error.
        shape: The grid's lengths X, Y and Z, in units of `x.stride`.
        origin: The coordinates of the grid's first cell, in the same units.
        batch_size: The number of clouds. By default it is the largest batch id plus one.

    Example:
        >>> x = SparseTensor(torch.tensor([[7.0]]), torch.tensor([[0, 0, 0, -1]]))
        >>> to_dense(x, (1, 1, 3), origin=(0, 0, -2))
        tensor([[[[[0., 7., 0.]]]]])
    """
    check = Checker("to_dense")
    batch, clouds = cloud_ids(check, check_sparse(check, "x", x), batch_size)
    shape, origin = check.integers("shape", shape, 1), check.integers("origin", origin, -MAX_ROWS - 2)
    coords, channels, volume = x._sites.coords, x.feats.shape[1], math.prod(shape)
    check.result_fits("shape", clouds, channels, *shape)
    i, j, k = cells = [coords[:, 1 + axis].long() - origin[axis] for axis in range(3)]
    on_each_axis = [(cell >= 0) & (cell < size) for cell, size in zip(cells, shape, strict=True)]
    inside = torch.stack(on_each_axis).all(0)
    check.contents(inside, "every voxel must lie within shape of origin", lambda: coords[~inside][0].tolist())

    planes = batch[:, None] * channels + torch.arange(channels, device=x.device)
    places = planes * volume + ((i * shape[1] + j) * shape[2] + k)[:, None]
    values = torch.where(x._sites.first_at_site()[:, None], x.feats, 0)
    dense = values.new_zeros(clouds * channels * volume).scatter_add_(0, places.flatten(), values.flatten())
    return dense.view(clouds, channels, *shape)


def _corner_rows(sites: Sites, cells: Tensor) -> Tensor:
    """The row at each corner of each sorted cell, or -1. A last, empty cell serves for index -1."""
    table = sites.rows_under(Sites(cells, sorted_and_distinct=True), _CORNERS)
    return torch.cat([table, table.new_full((1, 8), -1)])


def devoxelize(
    x: SparseTensor,
    points: Tensor,
    voxel_size: PerAxis,
    batch: Tensor | None = None,
    *,
    origin: PerAxis | None = None,
) -> Tensor:
    """Interpolates trilinearly between the centres of the eight voxels around each point.

    The weights are renormalised over the voxels present; a point with none gives zeros. The features and
    the points get gradients, and so do `voxel_size` and `origin` if they are tensors.

    Args:
        x: The input, at any stride.
        points: The packed `[N, 3]` positions at which to interpolate.
        voxel_size, origin: The grid at stride 1, as given to `SparseTensor.from_points`.
        batch: The `[N]` id of each point's cloud, in ascending order. Without it, all are in cloud 0.

    Returns:
        `[N, C]`, in the features' dtype.

    Example:
        >>> x = SparseTensor(torch.tensor([[4.0], [8]]), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]]))
        >>> devoxelize(x, torch.tensor([[0.75, 0.5, 0.5]]), 1.0)
        tensor([[5.]])
    """
    check = Checker("devoxelize")
    check_sparse(check, "x", x)
    points = check.tensor("points", points, POSITIONS, ("N", 3)).double()
    size, corner = (part.to(points.device) for part in grid_tensors(check, voxel_size, origin))
    # A tensor, since by a Python number CUDA would multiply with the reciprocal, and round unlike the CPU.
    steps = size * size.new_tensor(x.stride)
    finite = points.isfinite()  # the others stay out of the division, whose gradient they would spoil
    u = (points.where(finite, 0) - corner) / steps - 0.5  # voxel centres now lie at whole numbers
    u = u.where(finite, torch.nan)
    cells = voxelize(u, 1, batch=check.batch("batch", batch, points))
    rows = _corner_rows(x._sites, cells.coords)[cells.inverse]
    weights = trilinear_weights(u).masked_fill(rows < 0, 0)
    total = weights.sum(1, keepdim=True)
    return interpolate(x.feats, rows, (weights / total.masked_fill(total == 0, 1)).to(acc_dtype(x.dtype)))
