"""The point ops that torch_cluster and pyg-lib share. They differ in how they are given their clouds."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ..._core.checks import MAX_ROWS, Checker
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


def _span(check: Checker, ptr: Tensor, rows: int) -> tuple[int, int]:
    """The first and the last of the pointers."""
    if torch.compiler.is_exporting():
        check.contents(
            (pad(ptr, (1, 0)).diff() >= 0) & (ptr <= rows), "ptr must ascend within the rows", ptr.tolist
        )
        return ptr[0].item(), ptr[-1].item()  # type: ignore[return-value]
    bounds = ptr.tolist()  # the result's size needs a sync in any case
    if not bounds or bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > rows:
        raise check.error(f"ptr must ascend within 0 to {rows}, got {ptr}")
    return bounds[0], bounds[-1]


def fps(check: Checker, points: Tensor, ptr: Tensor, ratio: float | Tensor, random_start: bool) -> Tensor:
    """`ceil(n * ratio)` rows of each cloud, with the product in float32. `ptr` need not span every row."""
    ptr = check.indices("ptr", ptr, ("B + 1",))
    (first, last), sizes = _span(check, ptr, points.shape[0]), ptr.diff()
    if not isinstance(ratio, Tensor):
        ratio = torch.tensor(check.real("ratio", ratio))
    ratio = ratio.detach().to(points.device, torch.float32).flatten()
    if ratio.shape[0] != 1 and ratio.shape[0] != sizes.shape[0]:
        raise check.error(
            f"ratio must be one number, or one for each of {sizes.shape[0]} clouds, got {ratio.shape[0]}"
        )
    check.contents((ratio >= 0) & (ratio < math.inf), "ratio must be finite and at least 0", ratio.tolist)
    counts = (sizes.float() * ratio).ceil().long()
    points = points[first:last]
    clouds = Batch(check.op, points.shape[0], sizes.shape[0], offsets=ptr - first)
    return sample_packed(check, points, clouds, counts, "random" if random_start else 0) + first


def _directions(points: Tensor) -> Tensor:
    """Unit rows. A row of zeros becomes NaN, so as in the originals it neither finds nor is found."""
    return normalize(points / points.abs().amax(1, keepdim=True), dim=1)


def knn(check: Checker, clouds: SearchInput, k: int, cosine: bool) -> Tensor:
    """`[2, E]`: rows of `y`, and of their nearest in `x`."""
    k = check.integer("k", k, 0)
    if k == 0:
        return clouds.x.new_empty(2, 0, dtype=torch.int64)
    if cosine:  # between unit vectors, the squared distance is twice the cosine distance
        clouds = clouds._replace(x=_directions(clouds.x), y=_directions(clouds.y))
    return search.nearest(check, clouds, min(k, max(clouds.x.shape[0], 1))).edges()


def radius(check: Checker, clouds: SearchInput, r: float, limit: int, ignore_same_index: bool) -> Tensor:
    """`[2, E]`: rows of `y`, and the lowest `limit` rows of `x` that are strictly within `r` of each."""
    x, y, batch_x, batch_y = clouds
    r, limit = check.radius("r", r), check.integer("max_num_neighbors", min(limit, MAX_ROWS), 0)
    if limit == 0:
        return x.new_empty(2, 0, dtype=torch.int64)
    wanted = min(limit, max(x.shape[0], 1)) + int(ignore_same_index)
    slots = wanted if torch.compiler.is_exporting() else min(wanted, _FIRST_SLOTS)
    while True:
        found = search.ball_query(r, slots, x, y, None, batch_x, batch_y, inclusive=False)
        if slots == wanted or not (found.idx[:, -1] >= 0).any():
            break
        slots = min(wanted, 4 * slots)
    if ignore_same_index:
        is_centre = found.idx == torch.arange(y.shape[0], device=y.device)[:, None]
        is_centre[:, -1] |= ~is_centre.any(1)  # the last slot is a spare, for balls that hold their centre
        found.idx.masked_fill_(is_centre, -1)
    return found.edges()


def nearest(check: Checker, clouds: SearchInput) -> Tensor:
    """For each point of `x`, the nearest row of `y` in its cloud."""
    x, y, batch_x, batch_y = clouds
    if torch.compiler.is_exporting():  # a graph cannot list the clouds, so it looks at the result instead
        rows = search.nearest(check, SearchInput(y, x, batch_y, batch_x), 1).idx[:, 0]
        rule = "y must have points in every cloud that x has"
        check.contents((rows >= 0) | ~x.isfinite().all(1), rule, lambda: "none in one")
        return rows
    if y.shape[0] == 0 < x.shape[0]:
        raise check.error(f"y must have a point for the {x.shape[0]} of x to find, got none")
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
    if pos.shape[0] == 0:
        return pos.new_empty(0, dtype=torch.int64)
    start = pos.amin(0) if start is None else per_axis("start", start)
    end = pos.amax(0) if end is None else per_axis("end", end)

    def cells(points: Tensor) -> Tensor:
        offsets = points - start
        fractional = offsets.is_floating_point() or size.is_floating_point()
        return torch.div(offsets, size, rounding_mode=None if fractional else "trunc").long()

    strides = pad((cells(end) + 1).cumprod(0)[:-1], (1, 0), value=1)
    return (cells(pos) * strides).sum(1)
