"""What every call requires of its boxes."""

import math

from torch import Tensor

from .._core.checks import Checker


def check_sizes(check: Checker, name: str, boxes: Tensor) -> None:
    """A size of -inf passes, as that of a box that is not finite."""
    sizes = boxes.detach()[..., 3:6]
    negative = (sizes < 0) & (sizes > -math.inf)
    check.contents(~negative, f"{name} must have no negative size", lambda: sizes[negative][0].item())
