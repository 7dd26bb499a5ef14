"""PointNet++ for segmentation."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .._core.checks import Checker
from ..nn import FeaturePropagation, SetAbstraction


class PointNet2Segmenter(nn.Module):
    """Classifies every point: `xyz[B, N, 3]` and `features[B, in_channels, N]` give `[B, num_classes, N]`.

    It sees positions only relative to each other; add height as a feature if it matters. The default radii
    suit a cloud a few units across.

    Args:
        in_channels: Features per point. With 0, `features` may be None.
        num_classes: Logits per point.
        npoints: The centres of each level. A cloud needs at least as many points as the first.
        radii: The ball radius of each level.
        channels: The width of each level.
        nsample: Neighbours per ball.

    Example:
        >>> import torch
        >>> PointNet2Segmenter(4, 10)(torch.rand(2, 1500, 3), torch.rand(2, 4, 1500)).shape
        torch.Size([2, 10, 1500])
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        npoints: Sequence[int] = (1024, 256, 64, 16),
        radii: Sequence[float] = (0.1, 0.2, 0.4, 0.8),
        channels: Sequence[int] = (64, 128, 256, 512),
        nsample: int = 32,
    ) -> None:
        super().__init__()
        check = Checker("PointNet2Segmenter")
        widths = check.widths("channels", channels)
        npoints, radii = (
            check.widths("npoints", npoints, len(widths)),
            check.sequence("radii", radii, len(widths)),
        )
        self.encoders, self.decoders = nn.ModuleList(), nn.ModuleList()
        fine = check.integer("in_channels", in_channels, 0)
        for level, (npoint, radius, coarse) in enumerate(zip(npoints, radii, widths, strict=True)):
            half = (coarse + 1) // 2
            self.encoders.append(SetAbstraction(fine, npoint, [radius], [nsample], [[half, half, coarse]]))
            self.decoders.insert(0, FeaturePropagation(fine + coarse, [fine if level else coarse] * 2))
            fine = coarse
        self.head = nn.Linear(widths[0], check.integer("num_classes", num_classes, 1))

    def forward(self, xyz: Tensor, features: Tensor | None = None) -> Tensor:
        levels: list[Any] = [(xyz, features)]
        for encoder in self.encoders:
            levels.append(encoder(*levels[-1]))
        coarse_xyz, decoded = levels.pop()
        for decoder in self.decoders:
            xyz, skip = levels.pop()
            coarse_xyz, decoded = xyz, decoder(xyz, skip, coarse_xyz, decoded)
        return self.head(decoded.mT).mT.contiguous()
