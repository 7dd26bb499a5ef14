"""The part of `utils` that is the same in both dialects."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._core.checks import Checker
from ...ops.voxelize import PerAxis, voxelize
from .dialect import dialect_of
from .tensor import SparseBase, check_sparse


def make_tensor(x: Sequence[float], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    return torch.tensor(x, dtype=dtype, device=device)


def make_divisible(x: int, divisor: int) -> int:
    """Rounds up."""
    return -(-x // divisor) * divisor


def sparse_quantize(
    coords: np.ndarray, voxel_size: PerAxis = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    """The distinct int32 `floor(coords / voxel_size)`, sorted.

    With flags, a list that also holds each voxel's first point and each point's voxel.
    """
    voxels = voxelize(torch.from_numpy(np.array(coords, dtype=np.float64, order="C")), voxel_size)
    wanted = (voxels.coords[:, 1:], True), (voxels.first, return_index), (voxels.inverse, return_inverse)
    results = [tensor.contiguous().numpy() for tensor, asked in wanted if asked]
    return results if len(results) > 1 else results[0]


def _as_tensor(value: Tensor | np.ndarray) -> Tensor:
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value


def sparse_collate(inputs: Sequence[SparseBase]) -> SparseBase:
    """One tensor from single clouds, whose coordinates gain a batch column."""
    check = Checker("sparse_collate")
    if not inputs:
        raise check.error("inputs must hold at least one SparseTensor, got none")
    coords = []
    for cloud, x in enumerate(inputs):
        check_sparse(check, x)
        if x.stride != inputs[0].stride:
            raise AssertionError(
                f"{check.op}: the strides must be equal, got {inputs[0].stride} and {x.stride}"
            )
        columns = (1, 0) if dialect_of(x).batch_first else (0, 1)
        xyz = _as_tensor(x.coords)
        coords.append(
            nn.functional.pad(xyz.to(torch.promote_types(xyz.dtype, torch.int32)), columns, value=cloud)
        )
    feats = torch.cat([_as_tensor(x.feats) for x in inputs])
    return dialect_of(inputs[0]).tensor_class(feats, torch.cat(coords), inputs[0].stride)


def _collate_values(values: list[Any]) -> Any:
    if isinstance(values[0], np.ndarray | Tensor):
        return torch.stack([_as_tensor(value) for value in values])
    return sparse_collate(values) if isinstance(values[0], SparseBase) else sparse_collate_fn(values)


def sparse_collate_fn(inputs: Sequence[Any]) -> Any:
    """A DataLoader `collate_fn` for dictionaries. Any other samples come back as they are."""
    if not isinstance(inputs[0], dict):
        return inputs
    return {key: _collate_values([sample[key] for sample in inputs]) for key in inputs[0]}


def tune(
    model: nn.Module,
    data_loader: Iterable[Any],
    n_samples: int = 100,
    collect_fn: Callable[[Any], Any] | None = None,
    *settings: Any,
    **named_settings: Any,
) -> None:
    """Does nothing: the kernels have no settings to search."""
