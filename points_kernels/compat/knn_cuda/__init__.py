"""KNN_CUDA 0.2: nearest neighbours in float32, with plain distances and no gradient."""

from torch import Tensor, nn

from ..._core.checks import Checker
from ..._core.dtypes import POSITIONS
from ...ops.search import check_search, nearest

__version__ = "0.2"
__all__ = ["KNN", "knn"]


def _search(check: Checker, ref: Tensor, query: Tensor, k: int, transposed: bool) -> tuple[Tensor, Tensor]:
    """Of one cloud or a batch. Unless `transposed`, coordinates and neighbours come before the points."""
    if not transposed:
        ref, query = ref.mT, query.mT
    if check.integer("k", k, 1) > ref.shape[-2]:
        raise check.error(f"k must be at most the {ref.shape[-2]} points of ref, got {k}")
    clouds = check_search(check, ref.float(), query.float(), None, None, "D", ("ref", "query"))
    idx, dist2 = nearest(check, clouds, k)
    dist, idx = dist2.sqrt_(), idx.clamp_min_(0)  # a non-finite query finds row 0, at NaN
    return (dist, idx) if transposed else (dist.mT.contiguous(), idx.mT.contiguous())


def knn(ref: Tensor, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`(dist, idx)`, each `[k, M]`, of `[D, N]` points and `[D, M]` queries."""
    check = Checker("knn")
    dims = check.tensor("ref", ref, POSITIONS, ("D", "N")).shape[0]
    return _search(check, ref, check.tensor("query", query, POSITIONS, (dims, "M")), k, False)


class KNN(nn.Module):
    """`[B, D, N]` clouds give `(dist, idx)`, each `[B, k, M]`. `transpose_mode` swaps the last two axes."""

    def __init__(self, k: int, transpose_mode: bool = False) -> None:
        super().__init__()
        self.k = k
        self._t = transpose_mode

    def forward(self, ref: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        check = Checker("KNN")
        for name, points in (("ref", ref), ("query", query)):
            check.tensor(name, points, POSITIONS, ("B", "N", "D") if self._t else ("B", "D", "N"))
        return _search(check, ref, query, self.k, self._t)
