"""The sparse tensor."""

from .._common.spconv import core


class SparseConvTensor(core.SparseConvTensor):
    """`[N, C]` features at `[N, 1 + d]` indices, batch first. All that are made from it share its keys."""

    @property
    def sparity(self) -> float:
        """The share of the grid that is occupied, under the original's spelling."""
        return len(self.indices) / self.spatial_size / self.batch_size
