from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import POSITIONS
from ...ops import search

__all__ = ["knn"]


def knn(pos_support: Tensor, pos: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`(idx, dist2)`, each `[B, M, k]`, nearest first."""
    check = Checker("knn")
    count = check.tensor("pos_support", pos_support, POSITIONS, ("B", "N", "D")).shape[1]
    if check.integer("k", k, 1) > count:
        raise RuntimeError(f"knn: k must be at most the {count} points of a cloud, got {k}")
    idx, dist2 = search.knn(pos_support, pos, k)
    return idx, dist2.detach().float()
