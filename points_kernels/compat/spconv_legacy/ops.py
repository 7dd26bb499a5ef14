"""The calls beneath the layers. `grid`, `use_hash` and `algo` are for speed in spconv, and unused."""

import enum

from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS
from ...topology.kernel import Size
from .._common.spconv.pairs import RowPairs, conv_taps, find_pairs
from .._common.spconv.windows import Axes, get_conv_output_size, get_deconv_output_size, padded_by_half

__all__ = [
    "ConvAlgo",
    "get_conv_output_size",
    "get_deconv_output_size",
    "get_indice_pairs",
    "indice_conv",
    "indice_maxpool",
]


class ConvAlgo(enum.Enum):
    Native = 0
    Batch = 1
    BatchGemmGather = 2


def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Axes,
    ksize: Size = 3,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    out_padding: Size = 0,
    subm: bool = False,
    transpose: bool = False,
    grid: Tensor | None = None,
    use_hash: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output's indices, `[2, taps, N]` input and output rows, and how many of those each tap has."""
    window, placing = (ksize, stride, padding, dilation), padded_by_half if subm else None
    return find_pairs(indices, spatial_shape, window, out_padding, placing, bool(transpose))


def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
    algo: int = 0,
) -> Tensor:
    """Convolves over the pairs from `get_indice_pairs`, with gradients."""
    check, count = Checker("indice_conv"), len(indice_pair_num)
    taps = conv_taps(check, features, filters, count)
    own_tap = count // 2 if subm and count % 2 else None
    pairs = RowPairs.read(
        check,
        indice_pairs,
        indice_pair_num,
        len(features),
        num_activate_out,
        inverse=inverse,
        own_tap=own_tap,
    )
    return pairs.convolve(features, taps)


def indice_maxpool(
    features: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor, num_activate_out: int
) -> Tensor:
    check = Checker("indice_maxpool")
    check.tensor("features", features, FLOATS, ("N", "C"))
    return RowPairs.read(check, indice_pairs, indice_pair_num, len(features), num_activate_out).max_pool(
        features
    )
