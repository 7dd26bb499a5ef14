"""Joins samples into a batch."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...._core.checks import Checker
from .._coordinates import floored
from .._tensor import Device
from ._arrays import Array, as_tensor, check_matrix

__all__ = ["SparseCollation", "batch_sparse_collate", "batched_coordinates", "sparse_collate"]


def _batched(check: Checker, coords: Sequence[Array], dtype: torch.dtype, device: Device) -> Tensor:
    if dtype not in (torch.int32, torch.float32):
        raise check.error(f"dtype must be torch.int32 or torch.float32, got {dtype}")
    clouds = []
    for batch_id, cloud in enumerate(check.sequence("coords", coords)):
        check_matrix(check, f"coords[{batch_id}]", cloud)
        cloud = as_tensor(check, "coords", cloud).to(device)
        cloud = floored(check, cloud) if dtype == torch.int32 else cloud.float()
        clouds.append(pad(cloud, (1, 0), value=batch_id))
    widths = {cloud.shape[1] - 1 for cloud in clouds}
    if len(widths) > 1:
        raise check.error(f"coords must all have the same number of columns, got {sorted(widths)}")
    return torch.cat(clouds)


def batched_coordinates(
    coords: Sequence[Array], dtype: torch.dtype = torch.int32, device: Device = None
) -> Tensor:
    """`[N, 1 + D]` on `device` or the CPU, with each cloud's position in the list first. int32 floors."""
    return _batched(Checker("batched_coordinates"), coords, dtype, "cpu" if device is None else device)


def sparse_collate(
    coords: Sequence[Array],
    feats: Sequence[Array],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Device = None,
) -> tuple[Any, ...]:
    """The batched coordinates, the features and any labels. Labels that are not arrays stay a list.

    `device` is that of the coordinates alone, and by default the first cloud's.
    """
    check = Checker("sparse_collate")
    if device is None:
        device = getattr(check.sequence("coords", coords)[0], "device", "cpu")
    batched = _batched(check, coords, dtype, device)
    features = [as_tensor(check, "feats", part) for part in check.sequence("feats", feats, len(coords))]
    rows, feature_rows = [len(part) for part in coords], [len(part) for part in features]
    if rows != feature_rows:
        raise check.error(f"coords and feats must have the same lengths, got {rows} and {feature_rows}")
    if labels is None:
        return batched, torch.cat(features)
    if not isinstance(check.sequence("labels", labels, len(coords))[0], Array):
        return batched, torch.cat(features), list(labels)
    joined = torch.cat([torch.atleast_1d(as_tensor(check, "labels", part)) for part in labels])
    return batched, torch.cat(features), joined


def batch_sparse_collate(
    data: Sequence[Sequence[Any]], dtype: torch.dtype = torch.int32, device: Device = None
) -> tuple[Any, ...]:
    """A `collate_fn` for samples of (coordinates, features) or (coordinates, features, labels)."""
    coords, feats, *labels = zip(*Checker("batch_sparse_collate").sequence("data", data), strict=True)
    if len(labels) > 1:
        raise ValueError(f"batch_sparse_collate: a sample must have 2 or 3 parts, got {2 + len(labels)}")
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


class SparseCollation:
    """`batch_sparse_collate`, without the sample that would pass a positive limit, or any after it."""

    def __init__(
        self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Device = None
    ) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        totals, limit = list(accumulate(len(sample[0]) for sample in list_data)), self.limit_numpoints
        kept = bisect_right(totals, limit) if limit > 0 else len(totals)
        if totals and not kept:
            raise ValueError(
                f"SparseCollation: the first sample has {totals[0]} points, over the limit of {limit}"
            )
        if kept < len(totals):
            message = "SparseCollation: only %d of %d samples fit the limit of %d points"
            logging.getLogger(__name__).warning(message, kept, len(totals), limit)
        return batch_sparse_collate(list_data[:kept], self.dtype, self.device)
