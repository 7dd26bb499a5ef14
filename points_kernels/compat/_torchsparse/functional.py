"""The part of `nn.functional` that is the same in both dialects."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.checks import Checker
from ...sparse import global_pool
from .dialect import dialect_of
from .tensor import SparseBase, as_native, check_rows, fapply


def relu(input: SparseBase, inplace: bool = True) -> SparseBase:
    return fapply(input, functional.relu, inplace)


def silu(input: SparseBase, inplace: bool = True) -> SparseBase:
    return fapply(input, functional.silu, inplace)


def leaky_relu(input: SparseBase, negative_slope: float = 0.1, inplace: bool = True) -> SparseBase:
    return fapply(input, functional.leaky_relu, negative_slope, inplace)


def global_avg_pool(inputs: SparseBase) -> Tensor:
    """`[largest batch id + 1, C]`; zeros for an empty cloud."""
    return global_pool(as_native(Checker("global_avg_pool"), inputs), "mean")


def global_max_pool(inputs: SparseBase) -> Tensor:
    """`[largest batch id + 1, C]`; zeros for an empty cloud."""
    return global_pool(as_native(Checker("global_max_pool"), inputs), "max")


def spcrop(
    input: SparseBase, coords_min: Sequence[int] | None = None, coords_max: Sequence[int] | None = None
) -> SparseBase:
    """The rows with `coords_min <= (x, y, z) < coords_max`, with new caches."""
    check = Checker("spcrop")
    check_rows(check, input)
    dialect = dialect_of(input)
    xyz = input.coords[:, 1:] if dialect.batch_first else input.coords[:, :3]
    keep = xyz.new_ones(xyz.shape[0], dtype=torch.bool)
    for name, corner, compare in (("coords_min", coords_min, torch.ge), ("coords_max", coords_max, torch.lt)):
        if corner is not None:
            keep &= compare(xyz, xyz.new_tensor(check.reals(name, corner), dtype=torch.float64)).all(1)
    return dialect.tensor_class(input.feats[keep], input.coords[keep], input.stride)
