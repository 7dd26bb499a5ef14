"""Fast, exact point-cloud ops and sparse 3D convolution for PyTorch.

The public API is what `__all__` lists here and in `sparse`, `models` and `io`.
"""

from . import io, models, sparse
from .ops.gather import gather_operation, grouping_operation
from .ops.interpolate import knn_interpolate, three_interpolate
from .ops.sampling import furthest_point_sample
from .ops.scatter import scatter
from .ops.search import Neighbours, ThreeNearest, ball_query, knn, three_nn
from .ops.voxelize import Voxels, voxelize

__version__ = "0.1.0"

__all__ = [
    "Neighbours",
    "ThreeNearest",
    "Voxels",
    "ball_query",
    "furthest_point_sample",
    "gather_operation",
    "grouping_operation",
    "io",
    "knn",
    "knn_interpolate",
    "models",
    "scatter",
    "sparse",
    "three_interpolate",
    "three_nn",
    "voxelize",
]
