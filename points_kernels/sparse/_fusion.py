"""The containers that fuse their layers, and what the sequence runner must know of ours."""

from functools import partial
from typing import Any

from torch import nn

from .._core.torch_internals import AnyBatchNorm, can_bypass
from ..fusion.norm import Synchronised, apply_norm, call_norm
from ..fusion.sequence import Library, run_layers
from ._conv_modules import Conv3d, ConvTranspose3d
from ._norms import BatchNorm
from ._rowwise import ReLU
from ._tensor import SparseTensor, assemble

_ROWWISE = nn.Linear, nn.BatchNorm1d, nn.SyncBatchNorm, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.AlphaDropout
_WRAPPERS = nn.Sequential.__module__, nn.Module.__module__  # a compiled layer's class has no `forward`


class Sequential(nn.Sequential):
    """`torch.nn.Sequential`, with each `BatchNorm` and `ReLU` fused with the layers before them.

    It has the same state dict, and the same results within rounding. A layer that has a hook runs alone.

    torch's activations, and its `Linear`, `BatchNorm1d`, `LayerNorm`, `RMSNorm` and `Dropout`, are applied to
    the features, and are not fused.

    Example:
        >>> import torch
        >>> block = Sequential(Conv3d(4, 32), BatchNorm(32), ReLU())
        >>> block(SparseTensor(torch.ones(2, 4), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]])))
        SparseTensor(rows=2, channels=32, stride=(1, 1, 1), dtype=torch.float32, device=cpu)
    """

    def forward(self, input: Any) -> Any:
        return run_layers(NATIVE, self, input)


class Block(nn.Module):
    """A layer that is a sequence of steps, which can then be fused with those around it."""

    def steps(self, x: SparseTensor) -> list[Any]:
        raise NotImplementedError

    def forward(self, x: SparseTensor) -> SparseTensor:
        return run_layers(NATIVE, self.steps(x), x)


def _source_of_forward(layer: nn.Module) -> str:
    return getattr(type(layer), "forward", nn.Module.forward).__module__


def _takes_plain_tensors(layer: Any) -> bool:
    """Whether its `forward` is torch's. Our layers, and users' own, subclass torch's and replace that."""
    if not isinstance(layer, nn.Module) or isinstance(layer, nn.Identity):
        return False
    if type(layer) is nn.Sequential:
        return len(layer) > 0 and all(_takes_plain_tensors(child) for child in layer)
    source = _source_of_forward(layer)
    is_torchs = source.startswith("torch.nn.modules.") and source not in _WRAPPERS
    return is_torchs or isinstance(layer, Synchronised)


def _check_rowwise(layer: nn.Module) -> None:
    if isinstance(layer, nn.Sequential):
        for child in layer:
            _check_rowwise(child)
    elif not isinstance(layer, _ROWWISE) and _source_of_forward(layer) != nn.ReLU.__module__:
        raise TypeError(
            f"Sequential: torch.nn.{type(layer).__name__} cannot take a SparseTensor. Use its counterpart in"
            " points_kernels.sparse, or a module of your own that returns x.with_feats(layer(x.feats))"
        )


def _needs_our_loop(layer: Any) -> bool:
    """Whether torch's container would give a sparse tensor to a layer that takes plain ones."""
    if type(layer) is not nn.Sequential or "forward" in vars(layer):
        return False
    return any(_takes_plain_tensors(child) or _needs_our_loop(child) for child in layer)


def _call_with_our_loop(container: nn.Sequential, x: SparseTensor) -> Any:
    """Only a call of the container itself runs its hooks, so it borrows our `forward` for that call."""
    vars(container)["forward"] = partial(run_layers, NATIVE, container)
    try:
        return container(x)
    finally:
        vars(container).pop("forward", None)


def _call(layer: Any, x: Any) -> Any:
    if type(layer) is nn.Sequential and can_bypass(layer):
        return run_layers(NATIVE, layer, x)
    if not isinstance(x, SparseTensor):
        return layer(x)
    if not _takes_plain_tensors(layer):
        return _call_with_our_loop(layer, x) if _needs_our_loop(layer) else layer(x)
    _check_rowwise(layer)
    if isinstance(layer, AnyBatchNorm):
        return x.with_feats(apply_norm(layer, x.feats)[0])
    return x.with_feats(call_norm(layer, x.feats))


NATIVE = Library(
    features=lambda x: x._feats if type(x) is SparseTensor else None,
    with_features=lambda x, feats: assemble(feats, x._sites, x._stride, x._ancestors),
    norm=BatchNorm,
    relu=ReLU,
    norm_child="norm",
    containers=(nn.Sequential, Sequential),
    blocks=(Block,),
    convolutions=(Conv3d, ConvTranspose3d),
    same_sites=lambda x, other: other._sites is x._sites and other._stride == x._stride,
    call=_call,
)
