"""The neighbourhoods over which a set abstraction pools."""

from typing import NamedTuple

from torch import Tensor

from ..ops.gather import gather


class Balls(NamedTuple):
    xyz: Tensor
    """Packed `[N, 3]`."""
    centres: Tensor
    """`[M, 3]`, in the same dtype."""
    idx: Tensor
    """`[M, K]` rows of `xyz`. Spare slots repeat a hit, so only an empty ball holds -1."""
    unit: float

    def group(self, features: Tensor | None) -> list[Tensor]:
        """Each neighbour's offset from its centre in units, `[M, K, 3]`; then any features, `[M, K, C]`."""
        parts = [(gather(self.xyz, self.idx, "SetAbstraction") - self.centres[:, None]) / self.unit]
        if features is not None:
            parts.append(gather(features, self.idx, "SetAbstraction"))
        return parts

    def tiles(self, centres_each: int) -> list["Balls"]:
        pairs = zip(self.centres.split(centres_each), self.idx.split(centres_each), strict=True)
        return [Balls(self.xyz, centres, idx, self.unit) for centres, idx in pairs]
