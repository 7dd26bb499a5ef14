"""Per-axis values and coordinates, between the library's order and the native one.

Native sites hold the axes in reverse, after any that are missing. The library's taps run with the first axis
fastest and the native ones with the last, so its weights then serve as they are, with no copy in any pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.checks import Checker, Triple
from .._common.axes import axis_values

PerAxis = int | Sequence[int] | Tensor


def check_dimension(check: Checker, name: str, value: Any) -> int:
    if value is None:
        raise check.error(f"{name}, the number of spatial axes, must be given")
    ndim = check.integer(name, value, 1)
    if ndim > 3:
        raise NotImplementedError(f"{check.op}: at most 3 spatial axes are supported, got {ndim}")
    return ndim


def per_axis(check: Checker, name: str, value: Any, ndim: int, least: int = 1) -> list[int]:
    """One integer or `ndim` of them, as a list. A whole float counts as an integer."""
    values = axis_values(check, name, value, ndim)
    values = [int(item) if isinstance(item, float) and item.is_integer() else item for item in values]
    return [check.integer(name, item, least) for item in values]


def convert_to_int_list(arg: PerAxis, dimension: int) -> list[int]:
    return per_axis(Checker("convert_to_int_list"), "arg", arg, dimension, -(2**31))


def convert_to_int_tensor(arg: PerAxis, dimension: int) -> Tensor:
    return torch.tensor(convert_to_int_list(arg, dimension), dtype=torch.int32)


def native_axes(values: Sequence[int]) -> Triple:
    x, y, z = (*values, 1, 1)[:3]
    return z, y, x


def library_axes(values: Triple, ndim: int) -> tuple[int, ...]:
    return values[::-1][:ndim]


def native_columns(coordinates: Tensor) -> Tensor:
    """`[N, 1 + D]` to `[N, 4]`."""
    missing = 4 - coordinates.shape[1]
    return torch.cat([coordinates[:, :1], pad(coordinates[:, 1:], (0, missing)).flip(1)], 1)


def library_columns(coords: Tensor, ndim: int) -> Tensor:
    return torch.cat([coords[:, :1], coords[:, 4 - ndim :].flip(1)], 1)


def each_axis(operation: Any, *triples: Triple) -> Triple:
    z, y, x = map(operation, *triples)
    return z, y, x
