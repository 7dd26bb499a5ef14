"""Space-filling curves, by which Point Transformer V3 and its kin put a cloud in order."""

from typing import Literal

from torch import Tensor

from .._core.checks import Checker
from .._core.dtypes import INTEGERS
from .._core.library import define

_MAX_BITS = 21
_BITS_WITH_BATCH = 16  # as in Point Transformer V3; it leaves room for 32,768 clouds


@define("curve_codes(Tensor coords, bool hilbert, int bits) -> Tensor")
def _curve_codes(coords: Tensor, hilbert: bool, bits: int) -> Tensor:
    return coords.new_empty(coords.shape[0])


def curve_codes(
    coords: Tensor,
    order: Literal["z", "hilbert"] = "z",
    *,
    bits: int | None = None,
    batch: Tensor | None = None,
) -> Tensor:
    """Numbers cells along a curve that visits the whole grid. Sorting by these codes keeps neighbours close.

    Args:
        coords: Integer cells `[N, 3]`, with each coordinate from 0 to `2**bits - 1`.
        order: `"z"` gives Morton codes, which interleave the coordinates' bits with x's the highest.
            `"hilbert"` gives Skilling's Hilbert curve, on which consecutive cells always touch.
        bits: The grid has `2**bits` cells along each axis. It is at most 21, and Hilbert codes depend on it.
            The default is 21, or 16 with `batch`.
        batch: `[N]`, each cell's cloud, in any order. `batch * 8**bits` is added, so that codes sort by cloud
            first. There is room for `2**(63 - 3 * bits)` clouds.

    Returns:
        int64 `[N]`. Without `batch`, they are below `8**bits`.

    Example:
        >>> import torch
        >>> cells = torch.tensor([[0, 0, 1], [0, 1, 0], [1, 0, 0]])
        >>> curve_codes(cells), curve_codes(cells, "hilbert", bits=1)
        (tensor([1, 2, 4]), tensor([1, 3, 7]))
    """
    check = Checker("curve_codes")
    check.tensor("coords", coords, INTEGERS, ("N", 3))
    hilbert = check.choice("order", order, ("z", "hilbert")) == "hilbert"
    if bits is None:
        bits = _MAX_BITS if batch is None else _BITS_WITH_BATCH
    if (bits := check.integer("bits", bits, 1)) > _MAX_BITS:
        raise check.error(f"bits must be at most {_MAX_BITS}, got {bits}")
    if batch is None:
        return _curve_codes(coords.long(), hilbert, bits)
    ids, clouds = check.indices("batch", batch, coords.shape[:1]), 2 ** (63 - 3 * bits)
    valid = (ids >= 0) & (ids < clouds)
    check.contents(
        valid, f"batch must be from 0 to {clouds - 1} with {bits} bits", lambda: int(ids[~valid][0])
    )
    return _curve_codes(coords.long(), hilbert, bits) + ids * 8**bits
