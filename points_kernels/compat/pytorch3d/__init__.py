"""`pytorch3d._C`: the point ops of PyTorch3D 0.7's compiled module, under the original's own Python."""

from collections.abc import Callable
from typing import NoReturn

from .._common.left_out import left_out
from ._padded import packed_to_padded, padded_to_packed, sample_farthest_points
from ._search import ball_query, knn_points_backward, knn_points_idx

# The renderer reads these on import, and the losses import the renderer.
EPS = 1e-6
MAX_UINT = 2**32 - 1

__all__ = [
    "EPS",
    "MAX_UINT",
    "ball_query",
    "knn_points_backward",
    "knn_points_idx",
    "packed_to_padded",
    "padded_to_packed",
    "sample_farthest_points",
]

_LEFT_OUT = (
    "PulsarRenderer",
    "_rasterize_",
    "accum_",
    "edge_point_",
    "face_",
    "gather_scatter",
    "interp_face_",
    "iou_box3d",
    "marching_cubes",
    "mesh_",
    "point_edge_",
    "point_face_",
    "points_to_volumes_",
    "pulsar_",
    "rasterize_",
    "sample_pdf",
    "sigmoid_alpha_blend",
)


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith(_LEFT_OUT):
        return left_out(f"pytorch3d._C.{name}", "it has no kernels for meshes, volumes, boxes or rendering")
    raise AttributeError(f"module 'pytorch3d._C' has no attribute {name!r}")
