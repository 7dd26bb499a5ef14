"""`torch.ops.pyg`, through which PyG makes its calls."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._core.composites import define_composite
from .._common.left_out import left_out
from . import ops

GRAPH_OPS_REASON = "it has the point ops, and no graph ops or samplers"

# PyG calls these as soon as pyg_lib imports, without asking whether they exist.
_GRAPH_OPS = (
    "dist_neighbor_sample",
    "graclus_cluster",
    "hetero_neighbor_sample",
    "hetero_relabel_neighborhood",
    "merge_sampler_outputs",
    "neighbor_sample",
    "random_walk",
    "relabel_neighborhood",
)

_LIBRARY = torch.library.Library("pyg", "FRAGMENT")


def _knn(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    k: int = 1,
    cosine: bool = False,
    num_workers: int = 1,
) -> Tensor:
    return ops.knn(x, y, k, ptr_x, ptr_y, cosine)


def _radius(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    r: float = 1.0,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    ignore_same_index: bool = False,
) -> Tensor:
    return ops.radius(x, y, r, ptr_x, ptr_y, max_num_neighbors, num_workers, ignore_same_index)


def register() -> None:
    pair = "Tensor x, Tensor y, Tensor? ptr_x=None, Tensor? ptr_y=None"
    functions: dict[str, Callable[..., Tensor]] = {
        "fps(Tensor src, Tensor ptr, float ratio=0.5, bool random_start=True)": ops.fps,
        f"knn({pair}, int k=1, bool cosine=False, int num_workers=1)": _knn,
        f"radius({pair}, float r=1.0, int max_num_neighbors=32, int num_workers=1,"
        " bool ignore_same_index=False)": _radius,
        f"nearest({pair})": ops.nearest,
        "grid_cluster(Tensor pos, Tensor size, Tensor? start=None, Tensor? end=None)": ops.grid_cluster,
    }
    for signature, function in functions.items():
        define_composite(_LIBRARY, f"{signature} -> Tensor", function)
    for name in _GRAPH_OPS:
        setattr(torch.ops.pyg, name, left_out(f"torch.ops.pyg.{name}", GRAPH_OPS_REASON))
