"""torch-points-kernels 0.7, as it behaves on CUDA."""

from . import chamfer_dist, cluster, gridding, metrics, points_cpu, torchpoints
from .cluster import region_grow
from .cubic_feature_sampling import cubic_feature_sampling
from .knn import knn
from .metrics import instance_iou
from .torchpoints import (
    ThreeInterpolate,
    ball_query,
    ball_query_dense,
    ball_query_partial_dense,
    furthest_point_sample,
    grouping_operation,
    three_interpolate,
    three_nn,
)

__version__ = "0.7.0"

__all__ = [
    "ThreeInterpolate",
    "ball_query",
    "ball_query_dense",
    "ball_query_partial_dense",
    "chamfer_dist",
    "cluster",
    "cubic_feature_sampling",
    "furthest_point_sample",
    "gridding",
    "grouping_operation",
    "instance_iou",
    "knn",
    "metrics",
    "points_cpu",
    "region_grow",
    "three_interpolate",
    "three_nn",
    "torchpoints",
]
