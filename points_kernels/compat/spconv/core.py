import enum

__all__ = ["ConvAlgo"]


class ConvAlgo(enum.Enum):
    """A speed setting. Layers accept it, and it has no effect."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2
