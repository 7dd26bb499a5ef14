"""Space-filling curves, by which Point Transformer V3 and its kin put a cloud in order."""

from typing import Literal

from torch import Tensor

from .._core.checks import Checker
from .._core.dtypes import INTEGERS
from .._core.library import define

_MAX_BITS = 21


@define("curve_codes(Tensor coords, bool hilbert, int bits) -> Tensor")
def _curve_codes(coords: Tensor, hilbert: bool, bits: int) -> Tensor:
    return coords.new_empty(coords.shape[0])


def curve_codes(coords: Tensor, order: Literal["z", "hilbert"] = "z", *, bits: int = _MAX_BITS) -> Tensor:
    """Numbers cells along a curve that visits the whole grid. Sorting by these codes keeps neighbours close.

    Args:
        coords: Integer cells `[N, 3]`, with each coordinate from 0 to `2**bits - 1`.
        order: `"z"` gives Morton codes, which interleave the coordinates' bits with x's the highest.
            `"hilbert"` gives Skilling's Hilbert curve, on which consecutive cells always touch.
        bits: The grid has `2**bits` cells along each axis. It is at most 21, and Hilbert codes depend on it.

    Returns:
        int64 `[N]`, below `8**bits`.

    Example:
        >>> import torch
        >>> cells = torch.tensor([[0, 0, 1], [0, 1, 0], [1, 0, 0]])
        >>> curve_codes(cells), curve_codes(cells, "hilbert", bits=1)
        (tensor([1, 2, 4]), tensor([1, 3, 7]))
    """
    check = Checker("curve_codes")
    check.tensor("coords", coords, INTEGERS, ("N", 3))
    hilbert = check.choice("order", order, ("z", "hilbert")) == "hilbert"
    if (bits := check.integer("bits", bits, 1)) > _MAX_BITS:
        raise check.error(f"bits must be at most {_MAX_BITS}, got {bits}")
    return _curve_codes(coords.long(), hilbert, bits)
