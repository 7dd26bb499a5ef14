"""Keeps one point in each cell. These work on any number of columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...._core.checks import Checker
from ....topology.sites import Sites
from .._axes import PerAxis
from .._coordinates import floored
from .._tensor import Device
from ._arrays import Array, as_tensor, check_matrix

__all__ = [
    "fnv_hash_vec",
    "quantize",
    "quantize_label",
    "ravel_hash_vec",
    "sparse_quantize",
    "unique_coordinate_map",
]

_FNV_OFFSET_BASIS, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)


def _first_occurrences(cells: Tensor) -> tuple[Tensor, Tensor]:
    """The first row of each distinct int32 cell, and each row's place among those."""
    firsts = places = cells.new_zeros(len(cells))
    for columns in cells.split(3, 1):  # the groups found so far stand in for batch ids
        coords = torch.cat([places[:, None].int(), pad(columns, (0, 3 - columns.shape[1]))], 1)
        firsts, places = Sites.copy_of(coords).first_occurrences()
    return firsts, places


def _cells(check: Checker, coordinates: Array, size: Any = None) -> Tensor:
    """Divides as the input's own library does, so that a point on a face lands where it did in training."""
    check_matrix(check, "coordinates", coordinates)
    if size is not None:
        sizes = np.array(size.tolist() if isinstance(size, Tensor) else size)
        if sizes.shape not in ((), coordinates.shape[1:]) or not (np.isfinite(sizes) & (sizes > 0)).all():
            raise check.error(
                f"quantization_size must be one positive number or {coordinates.shape[1]}, got {size}"
            )
        if sizes.ndim and isinstance(coordinates, Tensor):
            coordinates = coordinates / torch.tensor(sizes, dtype=torch.float32, device=coordinates.device)
        elif sizes.ndim:
            coordinates = coordinates / sizes
        elif size != 1:
            coordinates = coordinates / (float(size) if isinstance(size, Tensor) else size)
    return floored(check, as_tensor(check, "coordinates", coordinates))


def _agreed_labels(
    check: Checker, labels: Array, firsts: Tensor, places: Tensor, ignore_label: int
) -> Tensor:
    labels = as_tensor(check, "labels", labels).to(places.device)
    if labels.dim() == 0 or labels.numel() != len(places):
        raise check.error(f"labels must be one for each of {len(places)} points, got {list(labels.shape)}")
    labels = labels.flatten()
    if not labels.is_floating_point() and labels.dtype != torch.int64:  # -100 would wrap round in uint8
        labels = labels.int()
    agreed = labels[firsts]
    return agreed.index_fill(0, places[labels != agreed[places]], ignore_label)


def _like(model: Array, result: Tensor) -> Array:
    return result.cpu().numpy() if isinstance(model, np.ndarray) else result


def sparse_quantize(
    coordinates: Array,
    features: Array | None = None,
    labels: Array | None = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: float | Sequence[float] | Array | None = None,
    device: Device = "cpu",
) -> Any:
    """The first point of each cell `floor(coordinates / quantization_size)`, in their order.

    Returns:
        Those of (cells, features, labels, index, inverse) that were asked for, in a tuple unless there is
        only one. A cell whose labels disagree gets `ignore_label`. Without labels, the cells and maps are
        always tensors, on `device`, and `return_maps_only` leaves out all but the maps.
    """
    check = Checker("sparse_quantize")
    cells = _cells(check, coordinates, quantization_size)
    cells = cells.to(device) if labels is None else cells
    firsts, places = _first_occurrences(cells)
    maps: list[Array] = [firsts] if return_index or (return_maps_only and labels is None) else []
    maps += [places] if return_inverse else []
    results: list[Array] = [cells[firsts]]
    if features is not None:
        if len(features) != len(cells):
            raise check.error(
                f"features must have a row for each of {len(cells)} points, got {len(features)}"
            )
        rows = firsts.to(features.device) if isinstance(features, Tensor) else firsts.cpu().numpy()
        results.append(features[rows])
    if labels is not None:
        results[0] = _like(coordinates, cells[firsts])
        results.append(_like(coordinates, _agreed_labels(check, labels, firsts, places, ignore_label)))
        maps = [_like(coordinates, torch.as_tensor(part)) for part in maps]
    elif return_maps_only:
        results = []
    results += maps
    return results[0] if len(results) == 1 else tuple(results)


def unique_coordinate_map(coordinates: Tensor, tensor_stride: PerAxis = 1) -> tuple[Tensor, Tensor]:
    """The first row at each coordinate, and each row's place among those. The stride changes neither."""
    return _first_occurrences(_cells(Checker("unique_coordinate_map"), coordinates))


def quantize(coords: Array) -> tuple[Array, Array]:
    """As `unique_coordinate_map`, in the input's own kind of array."""
    firsts, places = _first_occurrences(_cells(Checker("quantize"), coords))
    return _like(coords, firsts), _like(coords, places)


def quantize_label(coords: Array, labels: Array, ignore_label: int) -> tuple[Array, Array, Array]:
    """As `quantize`, and then each cell's label."""
    _, agreed, firsts, places = sparse_quantize(
        coords, labels=labels, ignore_label=ignore_label, return_index=True, return_inverse=True
    )
    return firsts, places, agreed


def fnv_hash_vec(arr: np.ndarray) -> np.ndarray:
    """Each row's 64-bit FNV-1 hash, which takes in a whole column where the usual form takes a byte."""
    check_matrix(Checker("fnv_hash_vec"), "arr", arr)
    hashes = np.full(len(arr), _FNV_OFFSET_BASIS)
    for column in np.asarray(arr).astype(np.int64).view(np.uint64).T:
        hashes = (hashes * _FNV_PRIME) ^ column
    return hashes


def ravel_hash_vec(arr: np.ndarray) -> np.ndarray:
    """Each row's row-major number in the least box that holds them all."""
    check_matrix(Checker("ravel_hash_vec"), "arr", arr)
    numbers = np.zeros(len(arr), np.uint64)
    if len(arr):
        wide = np.asarray(arr).astype(np.result_type(np.asarray(arr), np.int64))
        for column in (wide - wide.min(0)).astype(np.uint64).T:
            numbers = numbers * (column.max() + np.uint64(1)) + column
    return numbers
