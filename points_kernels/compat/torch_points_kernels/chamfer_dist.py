from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import POSITIONS
from ...ops import chamfer
from ...ops.search import SearchInput
from .._aliases import make_callable

__all__ = ["ChamferFunction", "chamfer_dist"]


def _check_dense(xyz1: Tensor, xyz2: Tensor) -> Checker:
    check = Checker("chamfer_dist")
    check.tensor("xyz1", xyz1, POSITIONS, ("B", "n1", 3))
    check.tensor("xyz2", xyz2, POSITIONS, (xyz1.shape[0], "n2", 3))
    return check


def chamfer_dist(xyz1: Tensor, xyz2: Tensor, ignore_zeros: bool = False) -> Tensor:
    """The mean squared distance to the nearest point of the other cloud, summed over both directions."""
    _check_dense(xyz1, xyz2)
    return chamfer.chamfer_dist(xyz1, xyz2, ignore_zeros)


class ChamferFunction:
    @staticmethod
    def apply(xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, Tensor]:
        """The `[B, n1]` and `[B, n2]` squared distances."""
        check = _check_dense(xyz1, xyz2)
        return (
            chamfer.nearest_dist2(check, SearchInput(xyz2, xyz1, None, None)),
            chamfer.nearest_dist2(check, SearchInput(xyz1, xyz2, None, None)),
        )


make_callable(__name__)
