"""Subsampling and searching clouds that are stacked in one tensor."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.checks import MAX_ROWS, Checker
from ..._core.dtypes import FLOATS, INTEGERS, widen_positions
from ...ops.batch import Batch
from ...ops.search import SearchInput, ball_query_op, check_search
from ...ops.segments import gather_csr, segment_csr
from ...ops.voxelize import Voxels, voxelize
from .._common.runs import places_in_runs

_USUAL_NEIGHBOURS = 64  # KPConv's balls hold some 20 to 50 points
_FOLD = 16  # points to a row, which then fills the processor's vectors


def _clouds(check: Checker, name: str, points: Tensor, lengths: Tensor) -> Batch:
    rows = check.tensor(name, points, FLOATS, ("N", 3)).shape[0]
    return Batch.from_counts(check, f"the lengths of {name}", lengths, rows)


def _lowest(points: Tensor, offsets: Tensor) -> Tensor:
    """Each cloud's minimum. A lone one may be a whole scan, so it is first folded down to a few points."""
    if len(offsets) == 2 and (folded := len(points) // _FOLD * _FOLD):
        few, _ = segment_csr(points[:folded].reshape(-1, 3 * _FOLD), offsets // _FOLD, "min")
        points = torch.cat([few.view(-1, 3), points[folded:]])
    return segment_csr(points, offsets.clamp(max=len(points)), "min")[0]


def _cells(points: Tensor, clouds: Batch, size: float) -> Voxels:
    """The original measures from a corner of each cloud, in float32. That decides points on a wall."""
    step, offsets = points.new_tensor(size), clouds.offsets()
    corners = ((_lowest(points, offsets) * step.reciprocal()).floor() * step).nan_to_num(0, 0, 0)
    shifted = gather_csr(-corners, offsets, len(points)).add_(points)
    return voxelize(shifted.div_(step), 1, batch=None if clouds.size() == 1 else clouds.ids())


def _sums(values: Tensor, cells: Voxels) -> Tensor:
    """One running sum for each cell, as in the original. `scatter` rounds a crowded cell's differently."""
    sums = values.new_zeros(values.shape[1], 1 + len(cells.counts))  # the first is for non-finite points
    return sums.index_add_(1, cells.inverse + 1, values.T).T[1:].contiguous()


def _commonest(labels: Tensor, cells: Voxels) -> Tensor:
    """Of labels that tie, the one whose first point comes last, as the original's hash table has it."""
    votes = voxelize(torch.stack([cells.inverse, labels, labels], 1), 1)
    scores = votes.counts * len(labels) + votes.first
    best = scores.new_zeros(len(cells.counts) + 1)  # the first is for non-finite points
    best.scatter_reduce_(0, votes.coords[:, 1].long() + 1, scores, "amax")
    return labels[best[1:] % len(labels)]


def subsample_stack(
    check: Checker,
    points: Tensor,
    lengths: Tensor,
    size: float,
    features: Tensor | None = None,
    labels: Tensor | None = None,
    most: int = 0,
) -> list[Tensor]:
    """The points, the lengths, and whichever of features and labels were given. `most` limits each cloud."""
    clouds = _clouds(check, "points", points, lengths)
    [points] = widen_positions(points)
    cells = _cells(points, clouds, check.lengths("the cells' size", float(size))[0])
    members = cells.counts[:, None].to(points.dtype)
    results = [_sums(points, cells) * members.reciprocal()]
    if features is not None:
        check.tensor("features", features, FLOATS, (clouds.rows, "C"))
        results.append(_sums(features, cells) / members)
    if labels is not None:
        check.tensor("classes", labels, INTEGERS, (clouds.rows,), (clouds.rows, "L"))
        columns = labels[None] if labels.dim() == 1 else labels.T
        results.append(torch.stack([_commonest(column, cells) for column in columns], 1))

    ids = cells.coords[:, 0].long()
    sizes = ids.bincount(minlength=clouds.size())
    if check.integer("max_p", most, -MAX_ROWS) > 0:
        # Cells are sorted, so the first `most` would be one side of the cloud. These are evenly spread.
        kept = places_in_runs(ids) * most % sizes[ids] < most
        results, sizes = [result[kept] for result in results], sizes.clamp(max=most)
    return [results[0], sizes.to(lengths.dtype), *results[1:]]


def _all_within(clouds: SearchInput, radius: float, slots: int) -> Tensor:
    """A sorted ball query, repeated for the balls that it fills. That is quicker than sorting whole lists."""
    idx, _ = ball_query_op(*clouds, radius, slots, True, False)  # nearest first, and strictly inside
    [full] = (idx[:, -1] >= 0).nonzero(as_tuple=True)
    table = torch.threshold_(idx.int(), -1, len(clouds.x))
    if len(full) == 0:
        return table[:, : int((idx.amax(0) >= 0).sum()) if len(idx) else 0].contiguous()
    rest = clouds._replace(y=clouds.y[full], batch_y=None if clouds.batch_y is None else clouds.batch_y[full])
    longer = _all_within(rest, radius, 4 * slots)
    return pad(table, (0, longer.shape[1] - slots), value=len(clouds.x)).index_copy_(0, full, longer)


def neighbour_table(
    check: Checker, queries: Tensor, supports: Tensor, q_lengths: Tensor, s_lengths: Tensor, radius: float
) -> Tensor:
    """int32 `[M, K]`: the supports strictly within `radius` of each query, nearest first."""
    batches = _clouds(check, "supports", supports, s_lengths), _clouds(check, "queries", queries, q_lengths)
    if len(q_lengths) != len(s_lengths):
        raise check.error(f"there are {len(q_lengths)} clouds of queries, but {len(s_lengths)} of supports")
    clouds = check_search(check, supports, queries, *batches, 3, ("supports", "queries"))
    return _all_within(clouds, check.radius("radius", radius), _USUAL_NEIGHBOURS)
