"""MSN's compiled `emd`, as in PoinTr: an auction between equal clouds, which fills the caller's tensors."""

from typing import Any

from torch import Tensor

from ..._core.checks import Checker
from ...ops.matching import LEAST_TOLERANCE, earth_movers_distance
from .._common.pulls import pulls
from .._common.results import write

__all__ = ["backward", "forward"]

_LOOSEST = 1e-3  # callers raise `eps` only so that the original ends in time


def forward(xyz1: Tensor, xyz2: Tensor, dist: Tensor, assignment: Tensor, *settings: Any) -> int:
    """Squared distances, and the matches. `settings` are some scratch tensors, then `eps` and `iters`."""
    *_, eps, _ = settings
    tolerance = min(max(Checker("emd.forward").radius("eps", eps), LEAST_TOLERANCE), _LOOSEST)
    matching = earth_movers_distance(xyz1.detach(), xyz2.detach(), tolerance=tolerance)
    write("emd.forward", (dist, matching.dist.square()), (assignment, matching.idx))
    return 1


def backward(xyz1: Tensor, xyz2: Tensor, grad_xyz1: Tensor, grad_dist: Tensor, assignment: Tensor) -> int:
    """Only the first cloud gets a gradient."""
    check = Checker("emd.backward")
    write(check.op, (grad_xyz1, pulls(check, xyz1, xyz2, assignment, grad_dist)), add=True)
    return 1
