"""Reductions over the ranges between consecutive pointers. These overwrite `out`."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from . import _reduce
from ._groups import Groups, by_pointers, length_of_out, resized, segment_axis


def _segments(check: Checker, src: Tensor, indptr: Tensor, out: Tensor | None) -> Groups:
    segment_axis(check, "indptr", indptr, src)
    groups = by_pointers(check, indptr, src.shape)
    if out is not None:
        groups.check_out(out, src, groups.size)
    return groups


def _extreme(src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str) -> tuple[Tensor, Tensor]:
    groups = _segments(Checker(f"segment_{reduce}_csr"), src, indptr, out)
    values, places = _reduce.extreme(groups, src, None, reduce)
    return (values if out is None else out.copy_(values)), places


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """Reduces entries `indptr[g]` up to `indptr[g + 1]` of `src`, along the last axis of `indptr`."""
    check = Checker("segment_csr")
    check.choice("reduce", reduce, _reduce.SEGMENT_REDUCTIONS)
    result = _reduce.by_name(_segments(check, src, indptr, out), src, None, reduce, "trunc")
    return result if out is None else out.copy_(result)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Each segment's sum."""
    return segment_csr(src, indptr, out, "sum")


segment_add_csr = segment_sum_csr


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Each segment's mean. Integers round towards zero."""
    return segment_csr(src, indptr, out, "mean")


def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each segment's least entry and its position, as `scatter_min` gives them."""
    return _extreme(src, indptr, out, "min")


def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each segment's greatest entry and its position, as `scatter_max` gives them."""
    return _extreme(src, indptr, out, "max")


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeats each entry of `src` over its segment. Entries of no segment are 0, or as `out` had them."""
    check = Checker("gather_csr")
    dim = segment_axis(check, "indptr", indptr, src)
    if out is not None:
        length = length_of_out(check, out, src, dim)
    else:
        length = max(int(indptr.max()), 0) if indptr.numel() else 0
    groups = by_pointers(check, indptr, resized(src.shape, dim, length))
    if groups.size != src.shape[dim]:
        raise check.error(f"indptr must bound the {src.shape[dim]} entries of src, got {list(indptr.shape)}")
    rows = groups.spread(groups.rows(src))
    if out is None:
        return groups.per_member(rows)
    groups.check_out(out, src, length)
    return out.copy_(groups.per_member(torch.where(groups.ids[:, None] < 0, groups.rows(out), rows)))
