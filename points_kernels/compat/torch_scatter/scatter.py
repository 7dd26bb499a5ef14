"""Reductions by an index in any order. With `out`, each folds into what that already holds."""

from torch import Tensor

from ..._core.checks import Checker
from . import _reduce
from ._groups import by_index


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduces the entries of `src` along `dim` that share an index."""
    check = Checker("scatter")
    check.choice("reduce", reduce, (*_reduce.SEGMENT_REDUCTIONS, "mul"))
    return _reduce.by_name(by_index(check, src, index, dim, out, dim_size), src, out, reduce, "floor")


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Each group's sum."""
    groups = by_index(Checker("scatter_sum"), src, index, dim, out, dim_size)
    return _reduce.total(groups, src, out)


scatter_add = scatter_sum


def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Each group's product, which is 1 for an empty one."""
    groups = by_index(Checker("scatter_mul"), src, index, dim, out, dim_size)
    return _reduce.product(groups, src, out)


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Each group's mean. Integers round down."""
    groups = by_index(Checker("scatter_mean"), src, index, dim, out, dim_size)
    return _reduce.mean(groups, src, out, "floor")


def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each group's least entry and its position; 0 and `src.size(dim)` for an empty group."""
    groups = by_index(Checker("scatter_min"), src, index, dim, out, dim_size)
    return _reduce.extreme(groups, src, out, "min")


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each group's greatest entry and its position; 0 and `src.size(dim)` for an empty group."""
    groups = by_index(Checker("scatter_max"), src, index, dim, out, dim_size)
    return _reduce.extreme(groups, src, out, "max")
