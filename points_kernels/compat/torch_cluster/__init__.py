"""The point ops of torch_cluster 1.6, as they behave on CUDA."""

from .._aliases import bind_aliases
from .._common.left_out import left_out
from .._common.point_graphs import grid_cluster
from ._points import fps, knn, knn_graph, nearest, radius, radius_graph

_REASON = "it has the point ops, and no graph ops"
graclus_cluster = left_out("torch_cluster.graclus_cluster", _REASON)
neighbor_sampler = left_out("torch_cluster.neighbor_sampler", _REASON)
random_walk = left_out("torch_cluster.random_walk", _REASON)

__version__ = "1.6.3"

__all__ = [
    "fps",
    "graclus_cluster",
    "grid_cluster",
    "knn",
    "knn_graph",
    "nearest",
    "neighbor_sampler",
    "radius",
    "radius_graph",
    "random_walk",
]

bind_aliases("torch_cluster")
