import torch
from torch import Tensor

from ...ops.instances import region_grow

__all__ = ["grow_proximity", "region_grow"]


def grow_proximity(
    pos: Tensor, batch: Tensor, nsample: int = 16, radius: float = 0.02, min_cluster_size: int = 32
) -> list[list[int]]:
    """`region_grow` of points that all have one label, as lists."""
    clusters = region_grow(pos, torch.zeros_like(batch), batch, (), nsample, radius, min_cluster_size)
    return [cluster.tolist() for cluster in clusters]
