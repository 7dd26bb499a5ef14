"""Reductions along the last axis of a sorted index. With `out`, each folds into what that already holds."""

from torch import Tensor

from ..._core.checks import Checker
from . import _reduce
from ._groups import Groups, broadcast_index, by_index, check_range, resized, segment_axis


def _segments(check: Checker, src: Tensor, index: Tensor, out: Tensor | None, dim_size: int | None) -> Groups:
    return by_index(check, src, index, segment_axis(check, "index", index, src), out, dim_size)


def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduces the entries of `src` that share an index."""
    check = Checker("segment_coo")
    check.choice("reduce", reduce, _reduce.SEGMENT_REDUCTIONS)
    return _reduce.by_name(_segments(check, src, index, out, dim_size), src, out, reduce, "trunc")


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Each segment's sum."""
    groups = _segments(Checker("segment_sum_coo"), src, index, out, dim_size)
    return _reduce.total(groups, src, out)


segment_add_coo = segment_sum_coo


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Each segment's mean. Integers round towards zero."""
    groups = _segments(Checker("segment_mean_coo"), src, index, out, dim_size)
    return _reduce.mean(groups, src, out, "trunc")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each segment's least entry and its position, as `scatter_min` gives them."""
    groups = _segments(Checker("segment_min_coo"), src, index, out, dim_size)
    return _reduce.extreme(groups, src, out, "min")


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each segment's greatest entry and its position, as `scatter_max` gives them."""
    groups = _segments(Checker("segment_max_coo"), src, index, out, dim_size)
    return _reduce.extreme(groups, src, out, "max")


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """For each entry of `index`, a copy of that entry of `src`."""
    check = Checker("gather_coo")
    dim = segment_axis(check, "index", index, src)
    size = check_range(check, index, src.shape[dim])
    shape = resized(src.shape, dim, index.shape[dim])
    groups = Groups(check, broadcast_index(check, "index", index.long(), shape, dim), dim, size)
    result = groups.per_member(groups.spread(groups.rows(src)))
    if out is None:
        return result
    groups.check_out(out, src, groups.length)
    return out.copy_(result)
