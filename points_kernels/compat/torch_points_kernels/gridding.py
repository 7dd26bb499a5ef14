from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import POSITIONS, distance_dtype
from ...ops.grid import check_scale, gridding, spread_on_grid
from .._aliases import make_callable

__all__ = ["GriddingFunction", "gridding"]


class GriddingFunction:
    @staticmethod
    def apply(ptcloud: Tensor, scale: int) -> Tensor:
        """`gridding` of points that are already scaled, all-zero ones included."""
        check = Checker("gridding")
        check.tensor("ptcloud", ptcloud, POSITIONS, ("B", "N", 3))
        return spread_on_grid(ptcloud.to(distance_dtype(ptcloud)), check_scale(check, scale))


make_callable(__name__)
