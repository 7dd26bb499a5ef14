"""Broadcasting of an index."""

from torch import Tensor

__all__ = ["broadcast"]


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """The index `src` in `other`'s shape. One of rank 1 lies along `dim`; any other gains trailing axes."""
    leading = (1,) * (dim + other.dim() if dim < 0 else dim) if src.dim() == 1 else ()
    trailing = (1,) * (other.dim() - len(leading) - src.dim())
    return src.reshape((*leading, *src.shape, *trailing)).expand(other.shape)
