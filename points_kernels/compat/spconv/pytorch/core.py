"""The sparse tensor, and the small names that live beside it."""

from typing import Any

from ...._core.checks import Checker
from ..._common.axes import axis_values
from ..._common.spconv.core import SparseConvTensor
from ..._common.spconv.core import scatter_nd as scatter_nd
from ..core import ConvAlgo as ConvAlgo
from ._sliding import IndiceData as IndiceData

__all__ = ["SparseConvTensor"]


class ImplicitGemmIndiceData:
    """Callers test the entries of `indice_dict` for this class. None of ours has it."""


def expand_nd(ndim: int, val: Any) -> list[int]:
    return [int(item) for item in axis_values(Checker("expand_nd"), "val", val, ndim)]
