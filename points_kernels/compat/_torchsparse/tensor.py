"""Sparse and point tensors. They hold anything and check nothing; the layers check what they read."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._core.checks import Checker, Triple
from ..._core.dtypes import FLOATS, INTEGERS
from ...sparse import SparseTensor
from ...topology.kernel import Size
from .caches import Caches, Range
from .dialect import dialect_of

_Sparse = TypeVar("_Sparse", bound="SparseBase")
_Movable = TypeVar("_Movable", bound="_FeatsAndCoords")


def make_ntuple(x: int | Sequence[int] | Tensor, ndim: int) -> tuple[int, ...]:
    """One value or `ndim` of them, as `ndim`."""
    values: Any = x.tolist() if hasattr(x, "tolist") else x
    values = tuple(values) if isinstance(values, Sequence) else (values,) * ndim
    if len(values) != ndim:
        raise AssertionError(f"make_ntuple: x must be one value or {ndim}, got {x}")
    return values


def _alias(name: str) -> Any:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


class _FeatsAndCoords:
    """Its conversions change the object itself, and return it."""

    F: Any
    C: Any

    def cpu(self: _Movable) -> _Movable:
        return self._convert(Tensor.cpu)

    def cuda(self: _Movable) -> _Movable:
        return self._convert(Tensor.cuda)

    def detach(self: _Movable) -> _Movable:
        return self._convert(Tensor.detach)

    def to(self: _Movable, device: torch.device | str | int, non_blocking: bool = True) -> _Movable:
        # The host reads coordinates at once, so a copy bound for it must wait.
        non_blocking = non_blocking and (isinstance(device, int) or torch.device(device).type != "cpu")
        return self._convert(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def _convert(self: _Movable, convert: Callable[[Tensor], Tensor]) -> _Movable:
        self.F, self.C = convert(self.F), convert(self.C)
        return self


class SparseBase(_FeatsAndCoords):
    F = _alias("feats")
    C = _alias("coords")
    spatial_range: Range | None = None

    def __init__(self, feats: Any, coords: Any, stride: Size = 1) -> None:
        self.feats, self.coords, self.s = feats, coords, stride

    @property
    def s(self) -> Any:
        return self.stride

    @s.setter
    def s(self, stride: Size) -> None:
        self.stride = make_ntuple(stride, 3)

    def half(self: _Sparse) -> _Sparse:
        self.feats = self.feats.half()
        return self

    def __add__(self, other: "SparseBase") -> "SparseBase":
        return with_feats(self, self.feats + other.feats)


class PointTensor(_FeatsAndCoords):
    """Features at points, with the caller's tables for moving them to and from voxels."""

    def __init__(
        self,
        feats: Any,
        coords: Any,
        idx_query: dict[Any, Any] | None = None,
        weights: dict[Any, Any] | None = None,
    ) -> None:
        self.F, self.C = feats, coords
        self.idx_query = {} if idx_query is None else idx_query
        self.weights = {} if weights is None else weights
        self.additional_features: dict[str, Any] = {"idx_query": {}, "counts": {}}

    def __add__(self, other: "PointTensor") -> "PointTensor":
        total = PointTensor(self.F + other.F, self.C, self.idx_query, self.weights)
        total.additional_features = self.additional_features
        return total


def check_sparse(check: Checker, x: object, kind: type[SparseBase] = SparseBase) -> None:
    if not isinstance(x, kind):
        expected = "a torchsparse SparseTensor" if kind is SparseBase else f"from {kind.__module__}"
        raise TypeError(f"{check.op}: input must be {expected}, got {type(x).__module__}.{type(x).__name__}")


def check_rows(check: Checker, x: SparseBase) -> Triple:
    """Requires features and coordinates that belong together, and returns the stride."""
    check_sparse(check, x)
    check.tensor("feats", x.feats, FLOATS, ("N", "C"))
    check.tensor("coords", x.coords, INTEGERS, (x.feats.shape[0], 4))
    return check.integers("the tensor's stride", x.stride, 1)


def with_feats(x: _Sparse, feats: Any) -> _Sparse:
    """Other features, with the coordinates and caches of `x`."""
    return dialect_of(x).with_feats(x, feats)


def as_native(check: Checker, x: SparseBase) -> SparseTensor:
    stride = check_rows(check, x)
    return SparseTensor(x.feats, Caches(x).bind(x.coords, stride).sites, stride)


def fapply(input: SparseBase, fn: Callable[..., Tensor], *args: Any, **kwargs: Any) -> SparseBase:
    """A tensor of `fn(input.feats, ...)` that shares the coordinates and caches."""
    check_sparse(Checker(getattr(fn, "__qualname__", "fapply")), input)
    return with_feats(input, fn(input.feats, *args, **kwargs))


def cat(inputs: Sequence[SparseBase]) -> SparseBase:
    """Joins the channels row by row, on the first tensor's coordinates and caches."""
    return with_feats(inputs[0], torch.cat([x.feats for x in inputs], dim=1))
