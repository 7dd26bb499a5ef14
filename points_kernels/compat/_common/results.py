"""Results for compiled modules that write into tensors which their caller allocates."""

from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import POSITIONS


def write(op: str, *pairs: tuple[Tensor, Tensor], add: bool = False) -> None:
    """Copies or adds each `(out, result)` pair's result. The shapes must agree: nothing is broadcast."""
    check = Checker(op)
    for out, result in pairs:
        target = check.tensor("the tensor for a result", out, POSITIONS, result.shape).detach()
        (target.add_ if add else target.copy_)(result.detach())
