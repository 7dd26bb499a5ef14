"""Sparse convolution and its transpose."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._core.checks import MAX_ROWS, Checker, Triple
from .._core.dtypes import FLOATS
from .._core.torch_internals import switches
from ..ops.conv import NO_FUSION, Fusion, check_groups, check_in_channels, sparse_conv
from ..ops.kernel_map import KernelMap
from ..topology.kernel import ONES, BoxKernel, Size
from ._tensor import SparseTensor, assemble, check_sparse

_PLAIN_TENSORS = Tensor, nn.Parameter
_NO_SITES = "pass target= to name the output sites, or generative=True to create them"


def _is_well_formed(x: SparseTensor, weight: Tensor, bias: Tensor | None, groups: int) -> bool:
    """A quick test, which the usual call passes. Any other gets the full checks, and their messages."""
    if type(x) is not SparseTensor or type(groups) is not int or type(weight) not in _PLAIN_TENSORS:
        return False
    feats, shape = x._feats, weight.shape
    for part in (weight,) if bias is None else (weight, bias):
        if type(part) not in _PLAIN_TENSORS or part.layout != torch.strided:
            return False
        if part.dtype not in FLOATS or part.device != feats.device:
            return False
    return (
        (feats.ndim, weight.ndim) == (2, 5)
        and feats.dtype in FLOATS
        and 0 < groups <= MAX_ROWS
        and shape[3] * groups == feats.shape[1]
        and shape[4] % groups == 0
        and (bias is None or bias.shape == shape[4:])
    )


def _check_parameters(
    check: Checker, x: SparseTensor, weight: Tensor, bias: Tensor | None, groups: int
) -> int:
    if _is_well_formed(x, weight, bias, groups):
        return groups
    channels = check_sparse(check, "x", x).feats.shape[1]
    check.tensor("weight", weight, FLOATS, ("kx", "ky", "kz", "Cin/groups", "Cout"))
    groups = check.integer("groups", groups, 1)
    owner = f"weight of shape {list(weight.shape)} with groups={groups}"
    check_in_channels(check, owner, weight.shape[3] * groups, "x", channels)
    check_groups(check, groups, f"the weight's {weight.shape[4]} output", weight.shape[4])
    if bias is not None:
        check.tensor("bias", bias, FLOATS, weight.shape[4:])
    return groups


def _is_finer(stride: Triple, than: Triple) -> bool:
    return stride != than and all(fine <= coarse for fine, coarse in zip(stride, than, strict=True))


def output_of(
    check: Checker, x: SparseTensor, kernel: BoxKernel, *, expand: bool
) -> tuple[KernelMap, Callable[[Tensor], SparseTensor]]:
    """The map of a window that slides over `x`, and a function that makes the output from its features."""
    sites, stride, ancestors = x._sites, x._stride, x._ancestors
    if kernel.stride != ONES:
        product = tuple(a * b for a, b in zip(stride, kernel.stride, strict=True))
        stride, ancestors = check.integers("x.stride * stride", product, 1), {**ancestors, stride: sites}
    if expand:
        sites = sites.expanded(kernel)
    elif kernel.stride != ONES:
        sites = sites.downsampled(kernel.stride)
    return x._sites.kernel_map(sites, kernel), lambda feats: assemble(feats, sites, stride, ancestors)


def conv3d(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | None = None,
    dilation: Size = 1,
    groups: int = 1,
    expand: bool = False,
) -> SparseTensor:
    """torch's dense convolution, evaluated only at the output sites.

    `out[o] = bias + sum over taps t of x[stride * o + dilation * t - padding] @ weight[t]`

    At stride 1, the output has the input's sites, in their order. At any other stride, it has the distinct
    values of `floor(coords / stride)`, sorted.

    On a GPU, float32 is multiplied in TF32 wherever `torch.nn.Conv3d` would do so, which is the default.
    Set `torch.backends.cudnn.allow_tf32 = False` for full precision.

    Args:
        x: The input, with `Cin` channels.
        weight: A matrix for each tap, `[kx, ky, kz, Cin / groups, Cout]`. `weight.permute(4, 3, 0, 1, 2)` is
            the weight of the same `torch.nn.Conv3d`.
        bias: A `[Cout]` vector to add to each output row.
        stride: How far the kernel moves between outputs, as an int or one for each axis.
        padding: How far before `stride * o` the first tap lies, as an int or one for each axis. The default
            centres an odd kernel at stride 1, and is 0 if the stride equals the kernel's size. With
            `span = dilation * (k - 1)`, it is `min(span // 2, max(0, span + 1 - stride))`.
        dilation: The distance between taps, as an int or one for each axis.
        groups: The number of equal groups into which the channels are split, each convolved by itself.
        expand: If true, the output has every site that the kernel reaches, sorted, and so it grows.

    Example:
        >>> import torch
        >>> x = SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]]))
        >>> conv3d(x, torch.ones(3, 3, 3, 1, 1)).feats.tolist()
        [[2.0], [2.0]]
    """
    return convolve(x, weight, bias, stride, padding, dilation, groups, expand, NO_FUSION)


def convolve(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size | None,
    dilation: Size,
    groups: int,
    expand: bool,
    fusion: Fusion,
    *,
    full_precision: bool = False,
) -> SparseTensor:
    check = Checker("conv3d")
    groups = _check_parameters(check, x, weight, bias, groups)
    kernel = BoxKernel.checked(check, tuple(map(int, weight.shape[:3])), stride, padding, dilation)
    pairs, with_feats = output_of(check, x, kernel, expand=bool(expand))
    tf32 = not full_precision and switches.conv_tf32
    return with_feats(sparse_conv(x._feats, weight, bias, pairs, groups, fusion, tf32=tf32))


def conv_transpose3d(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | None = None,
    dilation: Size = 1,
    groups: int = 1,
    target: SparseTensor | None = None,
    generative: bool = False,
) -> SparseTensor:
    """Upsamples, as the transpose of `conv3d`.

    `out[stride * i + dilation * t - padding] += x[i] @ weight[t]`

    By default the output has the sites that `x` had when it was last at `x.stride / stride`, in their order.

    Args:
        x: The input, with `Cin` channels.
        weight: A matrix for each tap, `[kx, ky, kz, Cin / groups, Cout]`.
        stride: The factor by which the output is finer, which must divide `x.stride`.
        bias, padding, dilation, groups: These mean what they do in `conv3d`.
        target: A tensor of stride `x.stride / stride`. If it is given, the output has its sites.
        generative: If true, the output has every site that the kernel reaches, sorted.

    Example:
        >>> import torch
        >>> x = SparseTensor(torch.ones(1, 1), torch.tensor([[0, 5, 5, 5]]), stride=2)
        >>> conv_transpose3d(x, torch.ones(2, 2, 2, 1, 4), stride=2, generative=True)
        SparseTensor(rows=8, channels=4, stride=(1, 1, 1), dtype=torch.float32, device=cpu)
    """
    return convolve_transposed(
        x, weight, bias, stride, padding, dilation, groups, target, generative, NO_FUSION
    )


def convolve_transposed(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size | None,
    dilation: Size,
    groups: int,
    target: SparseTensor | None,
    generative: bool,
    fusion: Fusion,
) -> SparseTensor:
    check = Checker("conv_transpose3d")
    groups = _check_parameters(check, x, weight, bias, groups)
    kernel = BoxKernel.checked(check, tuple(map(int, weight.shape[:3])), stride, padding, dilation)
    steps = list(zip(x.stride, kernel.stride, strict=True))
    if any(own % step for own, step in steps):
        raise check.error(
            f"stride must divide x.stride, {x.stride}, got {kernel.stride}. To upsample a new tensor,"
            f" give it a stride, then {_NO_SITES}"
        )
    out_stride = check.integers("stride", tuple(own // step for own, step in steps), 1)

    if target is not None:
        if generative:
            raise check.error("give either target or generative=True, got both")
        check_sparse(check, "x", x)  # whose device the target must share
        if check_sparse(check, "target", target).stride != out_stride:
            raise check.error(f"target must have stride x.stride / stride, {out_stride}, got {target.stride}")
        sites = target._sites
    elif generative:
        sites = x._sites.expanded(kernel, transposed=True)
    elif kernel.stride == ONES:
        sites = x._sites
    elif out_stride in x._ancestors:
        sites = x._ancestors[out_stride]
    else:
        raise check.error(f"x has no ancestor at stride {out_stride}; {_NO_SITES}")
    pairs = x._sites.kernel_map(sites, kernel, transposed=True)
    ancestors = {finer: found for finer, found in x._ancestors.items() if _is_finer(finer, out_stride)}
    feats = sparse_conv(x._feats, weight, bias, pairs, groups, fusion, tf32=switches.conv_tf32)
    return assemble(feats, sites, out_stride, ancestors)
