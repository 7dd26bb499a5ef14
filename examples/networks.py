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
        channels = 16, 32, 48, 64, 96
        self.unet = SparseUNet(in_channels, classes, channels=channels)
        # The length of the coarsest voxel, and how far the logits in one depend on points beyond it. The way
        # up passes on at most 2 coarsest voxels. The way down adds 2 voxels of each level, which come to
        # 4 coarsest ones, less one of the finest.
        self.stride = self.voxel_size * 2 ** (len(channels) - 1)
        self.reach = 6 * self.stride

    def forward(self, xyz: Tensor, features: Tensor, batch: Tensor | None = None) -> Tensor:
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
