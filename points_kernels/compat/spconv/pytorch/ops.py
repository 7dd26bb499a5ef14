"""The calls beneath the layers. `algo`, `timer` and `num_out_act_bound` are speed settings, and unused."""

from typing import Any

from torch import Tensor

from ...._core.checks import Checker
from ..._common.left_out import left_out
from ..._common.spconv.pairs import RowPairs, conv_taps, find_pairs
from ..._common.spconv.windows import Axes, centred, get_conv_output_size, get_deconv_output_size
from ..core import ConvAlgo

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size", "get_indice_pairs", "indice_conv"]


def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Axes,
    algo: ConvAlgo,
    ksize: Axes,
    stride: Axes,
    padding: Axes,
    dilation: Axes,
    out_padding: Axes,
    subm: bool = False,
    transpose: bool = False,
    num_out_act_bound: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output's indices, `[2, taps, N]` input and output rows, and how many of those each tap has."""
    if subm and not all(taps % 2 for taps in ksize):
        raise Checker("get_indice_pairs").error(f"a submanifold ksize must be odd, got {ksize}")
    window = ksize, stride, padding, dilation
    return find_pairs(indices, spatial_shape, window, out_padding, centred if subm else None, bool(transpose))


def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
    algo: ConvAlgo = ConvAlgo.Native,
    timer: Any = None,
) -> Tensor:
    """Convolves over the pairs from `get_indice_pairs`, with gradients."""
    check = Checker("indice_conv")
    taps = conv_taps(check, features, filters.movedim(0, -1), len(indice_pair_num))
    pairs = RowPairs.read(
        check, indice_pairs, indice_pair_num, len(features), num_activate_out, inverse=inverse
    )
    return pairs.convolve(features, taps)


_REASON = "use the layers, or get_indice_pairs with indice_conv"
get_indice_pairs_implicit_gemm = left_out("spconv.pytorch.ops.get_indice_pairs_implicit_gemm", _REASON)
implicit_gemm = left_out("spconv.pytorch.ops.implicit_gemm", _REASON)
implicit_gemm_backward = left_out("spconv.pytorch.ops.implicit_gemm_backward", _REASON)
indice_conv_backward = left_out("spconv.pytorch.ops.indice_conv_backward", "indice_conv has gradients itself")
