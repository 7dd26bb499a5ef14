"""Reductions over the ranges between consecutive pointers. These overwrite `out`."""

import math

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS
from ...ops import segments
from .._common.shortcuts import surely
from . import _reduce
from ._groups import by_pointers, length_of_out, resized, segment_axis


def _is_native(src: Tensor, indptr: Tensor) -> bool:
    """The native ops take floats, and one row of pointers. Other calls turn the pointers into an index."""
    return src.dtype in FLOATS and all(size == 1 for size in indptr.shape[:-1])


def _as_rows(src: Tensor, dim: int) -> Tensor:
    if (src.dim(), dim) == (2, 0):
        return src
    moved = src.movedim(dim, 0)
    return moved.reshape(moved.shape[0], math.prod(moved.shape[1:]))


def _laid_out_as(src: Tensor, dim: int, rows: Tensor) -> Tensor:
    if (src.dim(), dim) == (2, 0):
        return rows
    return rows.reshape(rows.shape[0], *src.shape[:dim], *src.shape[dim + 1 :]).movedim(0, dim).contiguous()


def _pointers(indptr: Tensor) -> Tensor:
    return indptr.long().flatten()


def _checked_axis(check: Checker, src: Tensor, indptr: Tensor, out: Tensor | None) -> int:
    dim = segment_axis(check, "indptr", indptr, src)
    if out is not None:
        check.tensor("out", out, (src.dtype,), resized(src.shape, dim, max(indptr.shape[dim] - 1, 0)))
    return dim


def _extreme(src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str) -> tuple[Tensor, Tensor]:
    check = Checker(f"segment_{reduce}_csr")
    dim = _checked_axis(check, src, indptr, out)
    if _is_native(src, indptr):
        rows, winners = segments.segment_csr(_as_rows(src, dim), _pointers(indptr), reduce)
        if not surely(winners, lambda found: found.min() >= 0):
            # -1 becomes the axis's length in one launch. ONNX's exporter needs the divisor as a tensor.
            winners = winners % torch.full((), src.shape[dim] + 1, dtype=torch.int64, device="cpu")
        values, places = _laid_out_as(src, dim, rows), _laid_out_as(src, dim, winners)
    else:
        values, places = _reduce.extreme(by_pointers(check, indptr, src.shape), src, None, reduce)
    return (values if out is None else out.copy_(values)), places


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """Reduces entries `indptr[g]` up to `indptr[g + 1]` of `src`, along the last axis of `indptr`."""
    check = Checker("segment_csr")
    check.choice("reduce", reduce, _reduce.SEGMENT_REDUCTIONS)
    dim = _checked_axis(check, src, indptr, out)
    if _is_native(src, indptr):
        reduce = "sum" if reduce == "add" else reduce
        rows, _ = segments.segment_csr(_as_rows(src, dim), _pointers(indptr), reduce)
        result = _laid_out_as(src, dim, rows)
    else:
        result = _reduce.by_name(by_pointers(check, indptr, src.shape), src, None, reduce, "trunc")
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
        length = torch.sym_max(indptr.max().item(), 0) if indptr.numel() else 0
    if max(indptr.shape[dim] - 1, 0) != src.shape[dim]:
        raise check.error(f"indptr must bound the {src.shape[dim]} entries of src, got {list(indptr.shape)}")
    if out is None and _is_native(src, indptr):
        return _laid_out_as(src, dim, segments.gather_csr(_as_rows(src, dim), _pointers(indptr), length))
    groups = by_pointers(check, indptr, resized(src.shape, dim, length))
    rows = groups.spread(groups.rows(src))
    if out is None:
        return groups.per_member(rows)
    groups.check_out(out, src, length)
    return out.copy_(groups.per_member(torch.where(groups.ids[:, None] < 0, groups.rows(out), rows)))
