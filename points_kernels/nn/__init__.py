"""Layers for point networks and voxel encoders."""

from ._batch_norm import SyncBatchNorm, convert_sync_batchnorm
from ._pointnet import FeaturePropagation, SetAbstraction
from ._voxels import DynamicScatter, Voxelization

__all__ = [
    "DynamicScatter",
    "FeaturePropagation",
    "SetAbstraction",
    "SyncBatchNorm",
    "Voxelization",
    "convert_sync_batchnorm",
]
