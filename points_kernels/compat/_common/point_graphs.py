"""The point ops that torch_cluster and pyg-lib share. They differ in how they are given their clouds."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ..._core.checks import Checker
from ..._core.dtypes import POSITIONS
from ...ops import search
from ...ops.batch import Batch
from ...ops.search import SearchInput
from .sampling import sample_packed

# A large cap on neighbours usually means "all", so the table starts this wide, and grows if a ball fills it.
_FIRST_SLOTS = 128


def as_points(check: Checker, name: str, points: object) -> Tensor:
    """`[N, D]`. A vector is one column, and further axes are flattened."""
    rank = max(points.dim(), 1) if isinstance(points, Tensor) else 2
    checked = check.tensor(name, points, POSITIONS, ("N", *["D"] * (rank - 1)))
    return checked[:, None] if rank == 1 else checked.flatten(1)


def search_input(
    check: Checker, x: Tensor, y: Tensor, batch_x: Tensor | Batch | None, batch_y: Tensor | Batch | None
) -> SearchInput:
    """Points that come without a batch are cloud 0, so the others must be too."""
    if (batch_x is None) != (batch_y is None):
        name, batch, points = ("batch_y", batch_y, y) if batch_x is None else ("batch_x", batch_x, x)
        ids = batch.ids() if isinstance(batch, Batch) else check.indices(name, batch, points.shape[:1])
        check.contents(ids == 0, "several clouds need both batch_x and batch_y", lambda: f"only {name}")
        batch_x = batch_y = None
    return search.check_search(check, x, y, batch_x, batch_y, "D")


def fps(check: Checker, points: Tensor, ptr: Tensor, ratio: float | Tensor, random_start: bool) -> Tensor:
    """`ceil(n * ratio)` rows of each cloud, with the product in float32. `ptr` need not span every row."""
    ptr = check.indices("ptr", ptr, ("B + 1",))
    bounds = ptr.tolist()  # the result's size needs a sync in any case
    if not bounds or bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > len(points):
        raise check.error(f"ptr must ascend within 0 to {len(points)}, got {ptr}")
    first, last, sizes = bounds[0], bounds[-1], ptr.diff()
    if not isinstance(ratio, Tensor):
        ratio = torch.tensor(check.real("ratio", ratio))
    ratio = ratio.detach().to(points.device, torch.float32).flatten()
    if len(ratio) not in (1, len(sizes)):
        raise check.error(
            f"ratio must be one number, or one for each of {len(sizes)} clouds, got {len(ratio)}"
        )
    check.contents((ratio >= 0) & (ratio < math.inf), "ratio must be finite and at least 0", ratio.tolist)
    counts = (sizes.float() * ratio).ceil().long()
    clouds = Batch(check.op, last - first, len(sizes), offsets=ptr - first)
    return sample_packed(check, points[first:last], clouds, counts, "random" if random_start else 0) + first


def _directions(points: Tensor) -> Tensor:
    """Unit rows. A row of zeros becomes NaN, so as in the originals it neither finds nor is found."""
    return normalize(points / points.abs().amax(1, keepdim=True), dim=1)


def knn(check: Checker, clouds: SearchInput, k: int, cosine: bool) -> Tensor:
    """`[2, E]`: rows of `y`, and of their nearest in `x`."""
    k = min(check.integer("k", k, 0), len(clouds.x))
    if k == 0:
        return clouds.x.new_empty(2, 0, dtype=torch.int64)
    if cosine:  # between unit vectors, the squared distance is twice the cosine distance
        clouds = clouds._replace(x=_directions(clouds.x), y=_directions(clouds.y))
    return search.nearest(check, clouds, k).edges()


def radius(check: Checker, clouds: SearchInput, r: float, limit: int, ignore_same_index: bool) -> Tensor:
    """`[2, E]`: rows of `y`, and the lowest `limit` rows of `x` that are strictly within `r` of each."""
    x, y, batch_x, batch_y = clouds
    r, limit = check.radius("r", r), check.integer("max_num_neighbors", min(limit, len(x)), 0)
    if limit == 0:
        return x.new_empty(2, 0, dtype=torch.int64)
    wanted = limit + bool(ignore_same_index)
    slots = min(wanted, _FIRST_SLOTS)
    while True:
        found = search.ball_query(r, slots, x, y, None, batch_x, batch_y, inclusive=False)
        if slots == wanted or not (found.idx[:, -1] >= 0).any():
            break
        slots = min(wanted, 4 * slots)
    if ignore_same_index:
        is_centre = found.idx == torch.arange(len(y), device=y.device)[:, None]
        is_centre[:, -1] |= ~is_centre.any(1)  # the last slot is a spare, for balls that hold their centre
        found.idx.masked_fill_(is_centre, -1)
    return found.edges()


def nearest(check: Checker, clouds: SearchInput) -> Tensor:
    """For each point of `x`, the nearest row of `y` in its cloud."""
    x, y, batch_x, batch_y = clouds
    if len(y) == 0 < len(x):
        raise check.error(f"y must have a point for the {len(x)} of x to find, got none")
    if batch_x is not None and batch_y is not None:
        ids_x, ids_y = batch_x.unique_consecutive(), batch_y.unique_consecutive()
        for name, ids in (("batch_x", ids_x), ("batch_y", ids_y)):
            if (ids.diff() < 0).any():
                raise check.error(f"{name} must ascend, got ids that fall")
        if lacking := ids_x[~torch.isin(ids_x, ids_y)].tolist():
            raise check.error(f"y must have points in every cloud that x has, got none in {lacking}")
    return search.nearest(check, SearchInput(y, x, batch_y, batch_x), 1).idx[:, 0]


def grid_cluster(pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None) -> Tensor:
    """Each point's cell in a grid from `start` to `end`, numbered with the first axis fastest.

    The bounds default to the points' own. As in the originals' CPU kernels, mixed dtypes are promoted.
    """
    check = Checker("grid_cluster")
    pos = as_points(check, "pos", pos).detach()
    pos = pos if pos.is_floating_point() else pos.long()  # a narrow dtype may not hold the grid's extent

    def per_axis(name: str, value: Tensor) -> Tensor:
        return check.tensor(name, value, POSITIONS, pos.shape[1:]).detach()

    size = per_axis("size", size)
    check.contents(size > 0, "size must be above 0", size.tolist)
    if len(pos) == 0:
        return pos.new_empty(0, dtype=torch.int64)
    start = pos.amin(0) if start is None else per_axis("start", start)
    end = pos.amax(0) if end is None else per_axis("end", end)

    def cells(points: Tensor) -> Tensor:
        offsets = points - start
        fractional = offsets.is_floating_point() or size.is_floating_point()
        return torch.div(offsets, size, rounding_mode=None if fractional else "trunc").long()

    strides = pad((cells(end) + 1).cumprod(0)[:-1], (1, 0), value=1)
    return (cells(pos) * strides).sum(1)
