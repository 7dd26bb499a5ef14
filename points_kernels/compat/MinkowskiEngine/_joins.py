"""Combines the features of tensors that have one key. Each function takes several, or one list."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.checks import Checker
from ._tensor import TensorBase, check_same_rows, check_tensor


def _joined(caller: str, given: Sequence[Any], join: Callable[[list[Tensor]], Tensor]) -> Any:
    check = Checker(caller)
    tensors = given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given
    first = check_tensor(check, "each operand", check.sequence("the tensors", tensors)[0])
    for other in tensors[1:]:
        check_same_rows(check, first, other)
    return first._like(join([x.F for x in tensors]))


def _total(features: list[Tensor]) -> Tensor:
    return reduce(operator.add, features)


def _mean(features: list[Tensor]) -> Tensor:
    return _total(features) / len(features)


def _variance(features: list[Tensor]) -> Tensor:
    centre = _mean(features)
    return _mean([(part - centre).square() for part in features])


def cat(*sparse_tensors: Any) -> Any:
    return _joined("cat", sparse_tensors, lambda features: torch.cat(features, -1))


def sum(*sparse_tensors: Any) -> Any:
    return _joined("sum", sparse_tensors, _total)


def mean(*sparse_tensors: Any) -> Any:
    return _joined("mean", sparse_tensors, _mean)


def var(*sparse_tensors: Any) -> Any:
    """The biased variance."""
    return _joined("var", sparse_tensors, _variance)


class _Stack(nn.Sequential):
    """Gives one input to every child, and joins their results."""

    _join: Callable[..., Any]

    def forward(self, x: TensorBase) -> Any:
        return self._join([child(x) for child in self])


class MinkowskiStackCat(_Stack):
    _join = staticmethod(cat)


class MinkowskiStackSum(_Stack):
    _join = staticmethod(sum)


class MinkowskiStackMean(_Stack):
    _join = staticmethod(mean)


class MinkowskiStackVar(_Stack):
    _join = staticmethod(var)
