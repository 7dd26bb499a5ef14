from collections.abc import Sequence

from torch import Tensor

from .... import sparse


def to_dense(feats: Tensor, coords: Tensor, spatial_range: Sequence[int] | None) -> Tensor:
    """`[B, X, Y, Z, C]` for a range of (B, X, Y, Z)."""
    if spatial_range is None:
        raise AssertionError("to_dense: the tensor needs a spatial_range, (batch, X, Y, Z)")
    batch_size, *shape = spatial_range
    dense = sparse.to_dense(sparse.SparseTensor(feats, coords), shape, batch_size=batch_size)
    return dense.movedim(1, 4).contiguous()
