"""Both models behind one call: packed `xyz[N, 3]`, `features[N, C]` and `batch[N]` give `[N, classes]`."""

from torch import Tensor, nn

import points_kernels as pk
from points_kernels.models import PointNet2Segmenter, SparseUNet
from points_kernels.sparse import SparseTensor


class VoxelNetwork(nn.Module):
    """Gives each point its voxel's logits."""

    def __init__(self, in_channels: int, classes: int, spacing: float) -> None:
        super().__init__()
        self.voxel_size = 2 * spacing
        self.unet = SparseUNet(in_channels, classes, channels=(16, 32, 48, 64, 96))

    def forward(self, xyz: Tensor, features: Tensor, batch: Tensor) -> Tensor:
        x, voxel_of_point = SparseTensor.from_points(xyz, features, self.voxel_size, batch)
        # A point that is not finite has voxel -1. Grouping gives it zeros, where indexing would wrap round.
        return pk.grouping_operation(self.unet(x), voxel_of_point[:, None])[:, 0]


class PointNetwork(nn.Module):
    """Each level has a quarter of the points before it, and twice the radius."""

    def __init__(self, in_channels: int, classes: int, spacing: float, points: int) -> None:
        super().__init__()
        self.pointnet = PointNet2Segmenter(
            in_channels,
            classes,
            npoints=[max(1, points // (8 * 4**level)) for level in range(4)],
            radii=[6 * spacing * 2**level for level in range(4)],
            channels=(32, 64, 128, 192),
            nsample=16,
        )

    def forward(self, xyz: Tensor, features: Tensor, batch: Tensor) -> Tensor:
        return self.pointnet(xyz, features, batch)
