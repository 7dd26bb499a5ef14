"""KPConv's `grid_subsampling` and `radius_neighbors`: stacked clouds in NumPy arrays, with their lengths."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..._core.checks import Checker
from ._stacks import neighbour_table, subsample_stack

__all__ = ["batch_query", "compute", "subsample", "subsample_batch"]


def _tensor(values: ArrayLike, dtype: type) -> Tensor:
    return torch.from_numpy(np.require(np.asarray(values), dtype, ["C", "W"]))


def subsample_batch(
    points: ArrayLike,
    batches: ArrayLike,
    *,
    features: ArrayLike | None = None,
    classes: ArrayLike | None = None,
    sampleDl: float = 0.1,
    method: str = "barycenters",
    max_p: int = 0,
    verbose: int = 0,
) -> tuple[NDArray[Any], ...]:
    """Each cell's mean point, the clouds' new lengths, then any mean features and commonest labels."""
    check = Checker("subsample")
    check.choice("method", method, ("barycenters", "voxelcenters"))  # the original treats them alike
    results = subsample_stack(
        check,
        _tensor(points, np.float32),
        _tensor(batches, np.int32),
        sampleDl,
        None if features is None else _tensor(features, np.float32),
        None if classes is None else _tensor(classes, np.int32),
        max_p,
    )
    return tuple(result.numpy() for result in results)


def subsample(points: ArrayLike, **options: Any) -> NDArray[Any] | tuple[NDArray[Any], ...]:
    """The same for one cloud, with no lengths. With neither features nor labels, the points come alone."""
    means, _, *others = subsample_batch(points, np.shape(points)[:1], **options)
    return (means, *others) if others else means


compute = subsample  # its name in older copies, such as openpoints'


def batch_query(
    queries: ArrayLike,
    supports: ArrayLike,
    q_batches: ArrayLike,
    s_batches: ArrayLike,
    *,
    radius: float = 0.1,
) -> NDArray[np.int32]:
    """Each query's neighbours, nearest first. `len(supports)` pads the rows to the longest."""
    clouds = _tensor(queries, np.float32), _tensor(supports, np.float32)
    lengths = _tensor(q_batches, np.int32), _tensor(s_batches, np.int32)
    return neighbour_table(Checker("batch_query"), *clouds, *lengths, radius).numpy()
