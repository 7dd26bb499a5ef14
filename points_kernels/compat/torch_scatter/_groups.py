"""Lays tensors of any rank out as the native ops want them: `[N, C]` rows, with one group id a row."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.checks import Checker
from ..._core.dtypes import INDICES, POSITIONS
from ...ops.gather import take_rows
from .utils import broadcast

# The original sums with torch's own ops, so it also takes bool and complex values.
DTYPES = (*POSITIONS, torch.bool, torch.complex64, torch.complex128)


class Groups:
    """The groups along axis `dim` of a tensor of `shape`.

    Axes along which the index is constant become channels. Each position on the others is a separate
    problem, a lane, and the lanes' groups are numbered one after another. Id -1 is in no group.
    """

    def __init__(self, check: Checker, index: Tensor, dim: int, size: int, *, has_gaps: bool = False) -> None:
        """`index` is already broadcast and checked. Only with `has_gaps` may it hold -1."""
        self.check, self.shape, self.dim, self.size = check, index.shape, dim, size
        self.length = index.shape[dim]
        others = [axis for axis in range(index.dim()) if axis != dim]
        channel_axes = [axis for axis in others if index.stride(axis) == 0 or index.shape[axis] == 1]
        lane_axes = [axis for axis in others if axis not in channel_axes]
        self._order = [*lane_axes, dim, *channel_axes]
        self.lanes = math.prod([index.shape[axis] for axis in lane_axes])  # Dynamo takes no generator here
        self._channels = math.prod([index.shape[axis] for axis in channel_axes])
        self.count = self.lanes * size

        if index.numel() == 0:
            self.ids = index.new_full((self.lanes * self.length,), -1)
            return
        one_channel = tuple(slice(1) if axis in channel_axes else slice(None) for axis in range(index.dim()))
        ids = index[one_channel].permute(self._order).reshape(self.lanes, self.length)
        if self.lanes > 1:
            shifted = ids + size * torch.arange(self.lanes, device=ids.device)[:, None]
            ids = shifted.masked_fill(ids < 0, -1) if has_gaps else shifted
        self.ids = ids.reshape(-1)

    def rows(self, tensor: Tensor) -> Tensor:
        """Members or groups, as `[lanes * tensor.shape[dim], channels]`."""
        return tensor.permute(self._order).reshape(self.lanes * tensor.shape[self.dim], self._channels)

    def per_group(self, rows: Tensor) -> Tensor:
        """One row for each group, back in the caller's layout."""
        return self._restore(rows, self.size)

    def per_member(self, rows: Tensor) -> Tensor:
        """One row for each member, back in the caller's layout."""
        return self._restore(rows, self.length)

    def spread(self, rows: Tensor) -> Tensor:
        """Each member's copy of its group's row, or zeros."""
        if rows.dtype in POSITIONS:
            return take_rows(rows, self.ids, self.check.op)
        return torch.cat([rows, rows.new_zeros(1, rows.shape[1])])[self.ids]

    def members(self) -> Tensor:
        """`[count, 1]`: how many each group has."""
        counts = self.ids.new_zeros(self.count + 1).index_add(0, self.ids + 1, torch.ones_like(self.ids))
        return counts[1:, None]

    def check_out(self, out: Tensor, src: Tensor, length: int) -> None:
        self.check.tensor("out", out, (src.dtype,), resized(self.shape, self.dim, length))

    def _restore(self, rows: Tensor, length: int) -> Tensor:
        shape = resized(self.shape, self.dim, length)
        if self.dim == 0 and self._order == [0, 1]:
            return rows.contiguous()
        inverse = [self._order.index(axis) for axis in range(len(shape))]
        return rows.reshape([shape[axis] for axis in self._order]).permute(inverse).contiguous()


def resized(shape: torch.Size, dim: int, length: int) -> tuple[int, ...]:
    return (*shape[:dim], length, *shape[dim + 1 :])


def check_any_rank(check: Checker, name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    rank = value.dim() if isinstance(value, Tensor) else 0
    return check.tensor(name, value, dtypes, ("N",) * rank)


def check_axis(check: Checker, src: Tensor, dim: int) -> int:
    dim = check.integer("dim", dim, -src.dim())
    if dim >= src.dim():
        raise check.error(f"dim must be one of the {src.dim()} axes of src, got {dim}")
    return dim % src.dim()


def segment_axis(check: Checker, name: str, index: Tensor, src: Tensor) -> int:
    """The segment forms work along the last axis that their index has."""
    check_any_rank(check, "src", src, DTYPES)
    if not 1 <= check_any_rank(check, name, index, INDICES).dim() <= src.dim():
        raise check.error(f"{name} must have from 1 to the {src.dim()} axes of src, got {list(index.shape)}")
    return index.dim() - 1


def length_of_out(check: Checker, out: Tensor, src: Tensor, dim: int) -> int:
    return check.tensor("out", out, (src.dtype,), ("N",) * src.dim()).shape[dim]


def broadcast_index(check: Checker, name: str, index: Tensor, shape: tuple[int, ...], dim: int) -> Tensor:
    try:
        return broadcast(index, index.new_empty(()).expand(shape), dim)
    except RuntimeError:
        raise check.error(f"{name} must broadcast to {list(shape)}, got {list(index.shape)}") from None


def check_range(check: Checker, index: Tensor, size: int | None) -> int:
    """Returns the number of groups, which by default is the largest index plus one."""
    if torch.compiler.is_compiling():  # the index may turn out empty, and the size may be a symbol
        count: Any = (pad(index.flatten(), (0, 1), value=-1).max() + 1).item() if size is None else size
        valid = (index >= 0) & (index < count)
        check.contents(valid, "index must be at least 0 and below dim_size", index.aminmax)
        return count
    if index.numel() == 0:
        return size or 0
    distinct = index[tuple(slice(None) if stride else slice(1) for stride in index.stride())]
    lowest, highest = torch.aminmax(distinct)
    size = max(int(highest) + 1, 0) if size is None else size
    valid = (lowest >= 0) & (highest < size)
    check.contents(valid, f"index must be at least 0 and below {size}", lambda: f"{lowest} to {highest}")
    return size


def by_index(
    check: Checker, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None
) -> Groups:
    """The groups of the scatter and COO forms."""
    check_any_rank(check, "src", src, DTYPES)
    index = check_any_rank(check, "index", index, INDICES).long()
    dim = check_axis(check, src, dim)
    if out is not None:
        dim_size = length_of_out(check, out, src, dim)
    elif dim_size is not None:
        dim_size = check.integer("dim_size", dim_size, 0)
    size = check_range(check, index, dim_size)
    groups = Groups(check, broadcast_index(check, "index", index, src.shape, dim), dim, size)
    if out is not None:
        groups.check_out(out, src, size)
    return groups


def by_pointers(check: Checker, indptr: Tensor, shape: tuple[int, ...]) -> Groups:
    """The groups of the CSR forms, for members of `shape`."""
    dim, indptr = indptr.dim() - 1, indptr.long()
    size, length = max(indptr.shape[-1] - 1, 0), shape[dim]
    valid = (pad(indptr, (1, 0)).diff() >= 0) & (indptr <= length)
    check.contents(valid, "indptr must ascend within the rows", lambda: f"{indptr} for {length} rows")
    # The id starts at -1, rises at each group's first row, and falls back to -1 after the last group.
    steps = torch.ones_like(indptr)
    steps[..., -1:] = -size
    changes = indptr.new_zeros(*indptr.shape[:-1], length + 1)
    changes[..., 0] = -1
    index = changes.scatter_add_(-1, indptr, steps).cumsum_(-1)[..., :length]
    return Groups(check, broadcast_index(check, "indptr", index, shape, dim), dim, size, has_gaps=True)
