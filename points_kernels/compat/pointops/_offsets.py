"""An offset tensor holds the end of each cloud, with no leading zero."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.checks import Checker, Shape
from ..._core.dtypes import POSITIONS
from ...ops.batch import Batch


def as_indices(check: Checker, name: str, value: object, shape: Shape) -> Tensor:
    """The original converts these itself, so any dtype will do."""
    return check.tensor(name, value, POSITIONS, shape).long()


def counts_of(check: Checker, name: str, offset: object, clouds: int | str = "B") -> Tensor:
    return pad(as_indices(check, name, offset, (clouds,)), (1, 0)).diff()


def clouds_of(check: Checker, prefix: str, xyz: Tensor, offset: object, clouds: int | str = "B") -> Batch:
    """Checks the arguments that are named `xyz` and `offset` after this prefix."""
    rows = check.tensor(f"{prefix}xyz", xyz, POSITIONS, ("N", 3)).shape[0]
    ends = as_indices(check, f"{prefix}offset", offset, (clouds,))
    return Batch.from_offsets(check, f"{prefix}offset", pad(ends, (1, 0)), rows)


def offset2batch(offset: Tensor) -> Tensor:
    """Each row's cloud, as int64."""
    return torch.repeat_interleave(counts_of(Checker("offset2batch"), "offset", offset))


def batch2offset(batch: Tensor) -> Tensor:
    """Each cloud's end, as int32."""
    return Checker("batch2offset").indices("batch", batch, ("N",)).bincount().cumsum(0).int()
