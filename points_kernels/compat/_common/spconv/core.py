"""The sparse tensor."""
# ruff: noqa: SLF001

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from .... import sparse
from ...._core.checks import Checker
from ...._core.dtypes import FLOATS, INDICES
from ..coords import CoordsBinding, CoordsFormat


class SparseConvTensor:
    """`[N, C]` features at `[N, 1 + d]` indices, batch first. Any attribute may be edited or reassigned.

    `grid`, `voxel_num` and the arguments after `indice_dict` are for speed in spconv, and unused.
    """

    _binding: CoordsBinding | None = None
    # Libraries that wrap this class copy these from one tensor to the next.
    benchmark = False
    force_algo: Enum | None = None
    int8_scale: Any = None
    thrust_allocator: Any = None
    _timer: Any = None

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, Any] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: Enum | None = None,
    ) -> None:
        check = Checker("SparseConvTensor")
        self.spatial_shape = [int(length) for length in spatial_shape]
        if len(self.spatial_shape) not in (1, 2, 3):
            raise NotImplementedError(
                f"{check.op}: spatial_shape must have 1 to 3 axes, got {self.spatial_shape}"
            )
        self._features = features
        self.indices = check.tensor("indices", indices, INDICES, ("N", 1 + len(self.spatial_shape)))
        self.batch_size = check.integer("batch_size", batch_size, 1)
        self.grid, self.voxel_num = torch.empty(0) if grid is None else grid, voxel_num
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.benchmark, self.force_algo = benchmark, force_algo
        self.benchmark_record: dict[str, Any] = {}

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """The cells of a `[B, *spatial_shape, C]` grid that have a non-zero channel, in row-major order."""
        if not isinstance(x, Tensor):
            raise Checker("from_dense").type_error("x", "a Tensor", x)
        if x.dim() < 3:
            raise Checker("from_dense").error(f"x must have shape [B, ..., C], got {list(x.shape)}")
        occupied = (x != 0).any(-1)
        return cls(x[occupied], occupied.nonzero().int().contiguous(), x.shape[1:-1], x.shape[0])

    @property
    def features(self) -> Tensor:
        """Stored as `_features`, which some libraries assign directly."""
        return self._features

    @features.setter
    def features(self, features: Tensor) -> None:
        self._features = features

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    @property
    def is_quantized(self) -> bool:
        return self.features.dtype == torch.qint8

    def find_indice_pair(self, key: Any) -> Any:
        """What the layer with that `indice_key` left, or None."""
        return None if key is None else self.indice_dict.get(key)

    def shadow_copy(self) -> "SparseConvTensor":
        """A new tensor that shares the features, the indices and their maps."""
        out = object.__new__(type(self))
        vars(out).update(vars(self), spatial_shape=list(self.spatial_shape))
        return out

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        """A new tensor that shares the indices and their maps."""
        out = self.shadow_copy()
        out.features = feature
        return out

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        """Those rows, with no keyed maps."""
        out = self.replace_feature(self.features[valid_indices])
        out.indices, out.indice_dict, out._binding = self.indices[valid_indices], {}, None
        return out

    def minus(self) -> "SparseConvTensor":
        return self.replace_feature(-self.features)

    def dense(self, channels_first: bool = True) -> Tensor:
        """Contiguous `[B, C, *spatial_shape]`, or `[B, *spatial_shape, C]`."""
        check, features = Checker("dense"), self.features
        if isinstance(features, Tensor) and not features.is_floating_point():
            # Native tensors hold floats, so labels and masks are looked up in a grid of row numbers.
            rows, channels = check.tensor("features", features, (features.dtype,), ("N", "C")).shape
            numbers = torch.arange(1, rows + 1, dtype=torch.float64, device=features.device)
            grid = self.replace_feature(numbers[:, None]).dense()[:, 0].long()
            dense = torch.cat([features.new_zeros(1, channels), features])[grid]
            return dense.movedim(-1, 1).contiguous() if channels_first else dense
        native = as_native(check, self)
        dense = sparse.to_dense(native, [*self.spatial_shape, 1, 1][:3], batch_size=self.batch_size)
        dense = dense.flatten(1 + len(self.spatial_shape))  # drops the padded axes
        return (dense if channels_first else dense.movedim(1, -1)).contiguous()

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        return self.replace_feature(self.features + (other if isinstance(other, Tensor) else other.features))

    __radd__ = __add__

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles hold `features` itself, and no `benchmark_record`."""
        self.benchmark_record = {}
        for name, value in state.items():
            setattr(self, name, value)

    def __repr__(self) -> str:
        return f"SparseConvTensor(features={list(self.features.shape)}, spatial_shape={self.spatial_shape})"


def bind(check: Checker, x: SparseConvTensor, ndim: int, known: CoordsBinding | None = None) -> CoordsBinding:
    """The binding of `x.indices`: its own or a `known` one, unless they have changed."""
    check.tensor("features", x.features, FLOATS, ("N", "C"))
    check.tensor("indices", x.indices, INDICES, (x.features.shape[0], 1 + ndim))
    x._binding = CoordsBinding.of(x.indices, CoordsFormat(ndim=ndim), x._binding, known)
    return x._binding


def check_sparse(check: Checker, name: str, value: object) -> SparseConvTensor:
    if not isinstance(value, SparseConvTensor):
        raise check.type_error(name, "a SparseConvTensor", value)
    return value


def check_alike(check: Checker, tensors: Sequence[SparseConvTensor], *, widths: bool) -> SparseConvTensor:
    """Requires one or more tensors on one grid and, with `widths`, of one width. Gives the first."""
    first = check_sparse(check, "each input", check.sequence("the inputs", tensors)[0])
    for other in tensors[1:]:
        check_sparse(check, "each input", other)
        for name, ours, theirs in (
            ("spatial_shape", list(first.spatial_shape), list(other.spatial_shape)),
            ("batch_size", first.batch_size, other.batch_size),
            ("channels", first.features.shape[1], (other if widths else first).features.shape[1]),
        ):
            if ours != theirs:
                raise check.error(f"the inputs must have the same {name}, got {ours} and {theirs}")
    return first


def as_native(check: Checker, x: SparseConvTensor) -> sparse.SparseTensor:
    sites = bind(check, x, len(x.spatial_shape)).sites
    return sparse.SparseTensor(x.features, sites)


def on_binding(x: SparseConvTensor, features: Tensor, binding: CoordsBinding) -> SparseConvTensor:
    """As `x.replace_feature`, on sites that may be others."""
    out = x.replace_feature(features)
    if binding is not x._binding:
        out.indices, out._binding = binding.coords(), binding
    return out


def scatter_nd(indices: Tensor, updates: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros of that shape, with `updates` at the places that the last axis of `indices` gives."""
    values = updates.reshape(*indices.shape[:-1], *shape[indices.shape[-1] :])
    return updates.new_zeros(tuple(shape)).index_put_(indices.unbind(-1), values)
