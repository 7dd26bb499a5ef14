"""Fast, exact point-cloud ops and sparse 3D convolution for PyTorch.

The ops on points are at the top level. The other public modules are `sparse`, `nn`, `models`, `boxes`, `io`,
`compat` and `onnx`.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from . import boxes, io, models, nn, sparse
from .ops.attention import varlen_attention
from .ops.chamfer import chamfer_dist
from .ops.curves import curve_codes
from .ops.gather import gather_operation, grouping_operation
from .ops.grid import cubic_feature_sampling, gridding
from .ops.instances import instance_iou, region_grow
from .ops.interpolate import knn_interpolate, three_interpolate
from .ops.matching import Matching, earth_movers_distance
from .ops.normals import estimate_normals
from .ops.sampling import furthest_point_sample
from .ops.scatter import scatter
from .ops.search import NeighbourLists, Neighbours, ThreeNearest, ball_query, knn, radius_search, three_nn
from .ops.tiles import Tile, tiles
from .ops.voxelize import Voxels, voxelize

if TYPE_CHECKING:
    from . import compat as compat
    from . import onnx as onnx

__version__ = "0.3.0"

__all__ = [
    "Matching",
    "NeighbourLists",
    "Neighbours",
    "ThreeNearest",
    "Tile",
    "Voxels",
    "ball_query",
    "boxes",
    "chamfer_dist",
    "cubic_feature_sampling",
    "curve_codes",
    "earth_movers_distance",
    "estimate_normals",
    "furthest_point_sample",
    "gather_operation",
    "gridding",
    "grouping_operation",
    "instance_iou",
    "io",
    "knn",
    "knn_interpolate",
    "models",
    "nn",
    "radius_search",
    "region_grow",
    "scatter",
    "sparse",
    "three_interpolate",
    "three_nn",
    "tiles",
    "varlen_attention",
    "voxelize",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("compat", "onnx"):  # loaded on first use, to keep the import quick
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
