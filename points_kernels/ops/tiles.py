"""Cuts a cloud into squares of its ground plan.

Each point gets a key, which holds its square and the outermost squares whose margins it lies in. Each chunk
of the cloud is sorted by key, which leaves *runs* of points that all belong to the same tiles. A tile finds
its runs in a sorted table, and so touches no point but its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, overload

import torch
from torch import Tensor

from .._core.checks import MAX_ROWS, Checker
from .._core.dtypes import POSITIONS
from .voxelize import PerAxis

_MAX_TILES = 1_000_000
_CHUNK = 2**18  # points at a time, so that temporaries stay small beside the cloud
_LIMIT = 2**29  # squares are numbered from -_LIMIT to _LIMIT - 1 along each axis
_COLUMN = 2 * _LIMIT  # square (i, j) has the id i * _COLUMN + j + _LIMIT
# A key is a square's id, and then four flags. A point is in the margin of every square that is less than
# `reach` squares away. Its flags say on which sides that also holds at exactly `reach`.
_FLAG_BITS = 4
_SIDES = ((1, 2), (4, 8))  # the flags for below and above, along x and along y


class Tile(NamedTuple):
    """One item of what `tiles` returns: the `M` points in or near one square."""

    rows: Tensor
    """int64 `[M]`: the indices of the points in the square or its margin, in ascending order."""
    inside: Tensor
    """bool `[M]`: which of `rows` are in the square itself."""


def _spans(starts: Tensor, counts: Tensor) -> Tensor:
    """The ranges of `counts` integers from each of `starts`, one after another."""
    shifts = (starts - counts.cumsum(0) + counts).repeat_interleave(counts)
    return shifts.add_(torch.arange(len(shifts), device=shifts.device))


@dataclass(frozen=True, eq=False, repr=False)
class _Tiles(Sequence[Tile]):
    order: Tensor  # the cloud's rows, run after run
    squares: Tensor  # each run's square, ascending
    runs: Tensor  # each run's flags, its start in `order`, and its length
    columns: Tensor  # every occupied i, ascending
    reach: int
    chosen: Tensor  # the squares of this sequence, which may be a slice

    def __len__(self) -> int:
        return len(self.chosen)

    @overload
    def __getitem__(self, index: int) -> Tile: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Tile]: ...
    def __getitem__(self, index: int | slice) -> Tile | Sequence[Tile]:
        if isinstance(index, slice):  # a tensor takes no negative step
            return replace(self, chosen=self.chosen[list(range(len(self))[index])])
        square = int(self.chosen[index])
        i, j = divmod(square, _COLUMN)
        near = self._runs_around(i, j)
        squares, (flags, starts, counts) = self.squares[near], self.runs[near].unbind(1)
        for steps, (below, above) in zip(
            (squares // _COLUMN - i, squares % _COLUMN - j), _SIDES, strict=True
        ):
            counts = counts * ((steps < self.reach) | (flags & below > 0))
            counts = counts * ((steps > -self.reach) | (flags & above > 0))
        rows, by_row = self.order.index_select(0, _spans(starts, counts)).sort(stable=True)
        return Tile(rows.long(), (squares == square).repeat_interleave(counts).index_select(0, by_row))

    def _runs_around(self, i: int, j: int) -> Tensor:
        bounds = self.columns.new_tensor([i - self.reach, i + self.reach + 1])
        left, right = torch.searchsorted(self.columns, bounds).tolist()
        columns = self.columns[left:right] * _COLUMN
        first = torch.searchsorted(self.squares, columns + max(j - self.reach, 0))
        end = torch.searchsorted(self.squares, columns + min(j + self.reach + 1, _COLUMN))
        return _spans(first, end - first)


def _keys(
    check: Checker, points: Tensor, size: float, margin: float, reach: int, origin: list[float]
) -> Tensor:
    # A tensor, because CUDA divides by a number as a product with its reciprocal, which rounds otherwise.
    side = points.new_tensor([size], dtype=torch.float64)
    numbers, flags = [], points.new_zeros(len(points), dtype=torch.uint8)
    for axis, (below, above) in enumerate(_SIDES):
        along = points[:, axis].double() - origin[axis]
        number = (along / side).floor_()
        if (number.abs() >= _LIMIT).any():
            raise check.error(
                f"a point is {number.abs().max():.3g} squares of size {size:g} from the origin, and the limit"
                " is 2^29; pass a larger size, or an origin near the points"
            )
        flags.add_(((along - margin) / side).floor_() <= number - reach, alpha=below)
        flags.add_(((along + margin) / side).floor_() >= number + reach, alpha=above)
        numbers.append(number.long())
    return (numbers[0] * _COLUMN + numbers[1] + _LIMIT) * 2**_FLAG_BITS + flags


def tiles(xyz: Tensor, size: float, margin: float = 0.0, *, origin: PerAxis | None = None) -> Sequence[Tile]:
    """Cuts a cloud into squares of its ground plan, to work on one at a time.

    A point's square is `floor((point - origin) / size)` along x and y, computed in float64. Each finite point
    is inside exactly one tile, and the other points are in none. A square and its margin both include their
    lower edges, and not their upper ones.

    The call takes time in proportion to the cloud, and keeps about four bytes a point. Each tile is made when
    you ask for it, in time that depends on its own points alone.

    Args:
        xyz: The positions of one cloud, `[N, 3]`.
        size: The length of a square's side. At most a million squares may be occupied.
        margin: How far beyond its square a tile takes points, along x and along y.
        origin: A corner of square (0, 0), as for `voxelize`. Its z has no effect.

    Returns:
        A sequence of `Tile(rows, inside)`, one for each occupied square, in order of x and then of y. A slice
        of it is made on demand too, so processes can share the work as `[rank::ranks]`.

    Example:
        >>> xyz = torch.tensor([[12.0, 0, 0], [1, 0, 0], [9, 0, 0]])
        >>> [(rows.tolist(), inside.tolist()) for rows, inside in tiles(xyz, 10, margin=1.5)]
        [([1, 2], [True, True]), ([0, 2], [True, False])]
    """
    check = Checker("tiles")
    xyz = check.tensor("xyz", xyz, POSITIONS, ("N", 3)).detach()
    if len(xyz) > MAX_ROWS:
        raise check.error(f"xyz must have at most {MAX_ROWS} points, got {len(xyz)}")
    size = check.real("size", size)
    if not 0 < size < math.inf:
        raise check.error(f"size must be finite and above 0, got {size}")
    margin = check.radius("margin", margin)
    corner = check.reals("origin", 0 if origin is None else origin)
    reach = math.ceil(min(margin / size, _COLUMN))

    order, tables = xyz.new_empty(len(xyz), dtype=torch.int32), []
    for number, points in enumerate(xyz.split(_CHUNK)):
        start = number * _CHUNK
        x, y, z = points.isfinite().unbind(1)
        finite = (x & y & z).nonzero()[:, 0]
        keys = _keys(check, points.index_select(0, finite), size, margin, reach, corner)
        keys, by_key = keys.sort(stable=True)
        order[start : start + len(keys)] = start + finite.index_select(0, by_key)
        keys, counts = keys.unique_consecutive(return_counts=True)
        starts = start + counts.cumsum(0) - counts
        tables.append(torch.stack([keys >> _FLAG_BITS, keys % 2**_FLAG_BITS, starts, counts], 1))
    table = torch.cat(tables)
    squares, by_square = table[:, 0].sort(stable=True)
    occupied = squares.unique_consecutive()
    if len(occupied) > _MAX_TILES:
        raise check.error(f"size {size:g} would make {len(occupied):,} tiles; the limit is {_MAX_TILES:,}")
    return _Tiles(
        order, squares, table[by_square, 1:], (occupied // _COLUMN).unique_consecutive(), reach, occupied
    )
