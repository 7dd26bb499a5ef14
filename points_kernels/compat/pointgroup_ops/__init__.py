"""PointGroup's ops, as the Python package that SPFormer and Pointcept install. Its indices are int32."""

from .._common.left_out import left_out
from ._proposals import ballquery_batch_p, bfs_cluster, get_iou, roipool, sec_max, sec_mean, sec_min
from ._voxels import point_recover, voxelization, voxelization_idx

Clustering = left_out("pointgroup_ops.Clustering", "call ballquery_batch_p and then bfs_cluster")

__all__ = [
    "ballquery_batch_p",
    "bfs_cluster",
    "get_iou",
    "point_recover",
    "roipool",
    "sec_max",
    "sec_mean",
    "sec_min",
    "voxelization",
    "voxelization_idx",
]
