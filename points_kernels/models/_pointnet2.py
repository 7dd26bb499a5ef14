"""PointNet++ for segmentation."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .._core.checks import Checker
from .._core.dtypes import POSITIONS
from .._core.torch_internals import can_bypass, is_eager
from ..nn import FeaturePropagation, SetAbstraction


class PointNet2Segmenter(nn.Module):
    """A PointNet++ that classifies every point.

    It sees positions only relative to each other; add height as a feature if it matters. The default radii
    suit a cloud a few units across.

    Args:
        in_channels: The number of features of each point. If it is 0, `features` may be None.
        num_classes: The number of logits for each point.
        npoints: The number of centres at each level. A dense cloud must have as many points as the first.
        radii: The radius of the balls at each level.
        channels: The number of features at each level.
        nsample: The number of neighbours in each ball.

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
        npoints = check.widths("npoints", npoints, len(widths))
        radii = check.sequence("radii", radii, len(widths))
        self.encoders, self.decoders = nn.ModuleList(), nn.ModuleList()
        fine = check.integer("in_channels", in_channels, 0)
        for level, (npoint, radius, coarse) in enumerate(zip(npoints, radii, widths, strict=True)):
            half = (coarse + 1) // 2
            self.encoders.append(SetAbstraction(fine, npoint, [radius], [nsample], [[half, half, coarse]]))
            self.decoders.insert(0, FeaturePropagation(fine + coarse, [fine if level else coarse] * 2))
            fine = coarse
        self.head = nn.Linear(widths[0], check.integer("num_classes", num_classes, 1))

    def forward(self, xyz: Tensor, features: Tensor | None = None, batch: Tensor | None = None) -> Tensor:
        """Gives the logits: dense, `[B, num_classes, N]`, or packed, `[N, num_classes]`.

        Args:
            xyz: The positions, either dense, `[B, N, 3]`, or packed, `[N, 3]`, from clouds of any sizes.
            features: The features, either dense, `[B, in_channels, N]`, or packed, `[N, in_channels]`.
            batch: For packed points, the `[N]` id of each one's cloud, in ascending order.
        """
        check = Checker("PointNet2Segmenter")
        check.batch("batch", batch, check.tensor("xyz", xyz, POSITIONS, ("B", "N", 3), ("N", 3)))
        dense = xyz.dim() == 3
        # Features can skip two transpositions a layer, unless someone else's code will see them.
        options = {"contiguous": False} if self._has_stock_layers() else {}
        levels: list[Any] = [(xyz, features) if dense else (xyz, features, batch)]
        for encoder in self.encoders:
            levels.append(encoder(*levels[-1], **options))
        coarse_xyz, decoded, *coarse_batch = levels.pop()
        for decoder in self.decoders:
            xyz, skip, *fine_batch = levels.pop()
            decoded = decoder(xyz, skip, coarse_xyz, decoded, *fine_batch, *coarse_batch, **options)
            coarse_xyz, coarse_batch = xyz, fine_batch
        return self.head(decoded.mT).mT.contiguous() if dense else self.head(decoded)

    def _has_stock_layers(self) -> bool:
        layers = *self.encoders, *self.decoders
        return is_eager() and all(
            type(layer) in (SetAbstraction, FeaturePropagation) and can_bypass(layer) for layer in layers
        )
