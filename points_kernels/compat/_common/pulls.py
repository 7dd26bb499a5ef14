"""The gradient of squared distances to known partners, for the losses that write their own backward pass."""

from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, distance_dtype
from ...ops.gather import gather_operation


def pulls(check: Checker, xyz: Tensor, partners: Tensor, idx: Tensor, grad: Tensor) -> Tensor:
    """`[B, N, D]`: the gradient of `xyz`, given that of its `[B, N]` squared distances to `partners[idx]`."""
    clouds, points, dims = check.tensor("each cloud", xyz, FLOATS, ("B", "N", "D")).shape
    check.tensor("each cloud", partners, FLOATS, (clouds, "M", dims))
    check.tensor("the distances' gradient", grad, FLOATS, (clouds, points))
    matched = gather_operation(partners.mT, check.indices("idx", idx, (clouds, points))).mT
    return 2 * grad[..., None] * (xyz.to(distance_dtype(xyz, partners)) - matched)
