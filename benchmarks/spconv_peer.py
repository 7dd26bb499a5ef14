"""The sparse jobs in spconv's API, which spconv and spconv-triton share."""

import copy
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from points_kernels.sparse import BatchNorm, Conv3d, ConvTranspose3d, ReLU

from .harness import Peer, Run, with_backward

COARSEST_STRIDE = 8  # shifting by a multiple of this keeps every level's sites


def peers(prepare: Callable[[ModuleType], Run], precision: str = "float32") -> dict[str, Peer]:
    """`prepare` takes either package's `pytorch` module. On the CPU, plain torch is as fast as spconv.

    spconv-triton sits out full float32, for which it would tune for minutes more.
    """

    def prepare_at_torchs_precision(package: ModuleType) -> Run:
        constants: Any = import_module(f"{package.__name__}.constants")
        constants.SPCONV_ALLOW_TF32 = torch.backends.cudnn.allow_tf32
        return prepare(import_module(f"{package.__name__}.pytorch"))

    peer = partial(Peer, prepare=prepare_at_torchs_precision, only_on="cuda", convolves_by_products=True)
    if precision == "full float32":
        return {"spconv": peer("spconv")}
    return {"spconv": peer("spconv"), "spconv-triton": peer("spconv_triton")}


def on_grid(coords: Tensor) -> tuple[Tensor, list[int], int]:
    """spconv takes no negative coordinates, and wants the grid's shape and the number of clouds."""
    coords = coords - coords.amin(0) // COARSEST_STRIDE * COARSEST_STRIDE
    last_cloud, *corner = coords.amax(0).tolist()
    return coords, [(cell // COARSEST_STRIDE + 1) * COARSEST_STRIDE for cell in corner], last_cloud + 1


def neighbour_table(coords: Tensor, spconv: ModuleType) -> Run:
    """The 3x3x3 map, ready to train on. The run gives the input row of each tap and output, or -1."""
    coords, shape, clouds = on_grid(coords)
    algorithm, ones = spconv.ConvAlgo.MaskImplicitGemm, [1, 1, 1]
    build = spconv.ops.get_indice_pairs_implicit_gemm
    return lambda: build(coords, clouds, shape, algorithm, [3, 3, 3], ones, ones, ones, [0, 0, 0], subm=True)[
        2
    ]


def convolution(feats: Tensor, coords: Tensor, weight: Tensor, spconv: ModuleType) -> Run:
    layer = spconv.SubMConv3d(*weight.shape[3:], 3, bias=False, indice_key="shared").to(feats)
    layer.weight.data.copy_(weight.permute(4, 0, 1, 2, 3))
    with torch.no_grad():
        mapped = layer(spconv.SparseConvTensor(feats, *on_grid(coords)))
    run = with_backward(lambda: layer(mapped.replace_feature(feats)).features, feats, layer.weight)

    def in_our_layout() -> tuple[Tensor, ...]:
        *rows, weight_grad = run()
        return *rows, weight_grad.permute(1, 2, 3, 4, 0)

    return in_our_layout


def _convolution_like(spconv: ModuleType, layer: Conv3d | ConvTranspose3d, level: int) -> nn.Module:
    """`level` is that of the result."""
    sizes = layer.in_channels, layer.out_channels
    if layer.kernel_size[0] == 1:  # spconv's own is a matrix product too
        linear = nn.Linear(*sizes, bias=layer.bias is not None)
        linear.load_state_dict(layer.state_dict() | {"weight": layer.weight[0, 0, 0].T})
        return linear
    if isinstance(layer, ConvTranspose3d):
        twin = spconv.SparseInverseConv3d(*sizes, 2, bias=False, indice_key=f"down {level + 1}")
    elif layer.stride[0] == 2:
        twin = spconv.SparseConv3d(*sizes, 2, stride=2, bias=False, indice_key=f"down {level}")
    else:
        twin = spconv.SubMConv3d(*sizes, 3, bias=False, indice_key=f"level {level}")
    twin.weight.data.copy_(layer.weight.permute(4, 0, 1, 2, 3))
    return twin


def unet_like(spconv: Any, model: Any) -> nn.Module:
    """A `SparseUNet` and its weights in spconv's layers. It takes a `SparseConvTensor`."""

    class Residual(spconv.SparseModule):
        def __init__(self, block: Any, level: int) -> None:
            super().__init__()
            self.main, self.shortcut = twin(block.main, level), twin(block.shortcut, level)

        def forward(self, x: Any) -> Any:
            out = self.main(x)
            return out.replace_feature((out.features + self.shortcut(x).features).relu_())

    def twin(layer: nn.Module, level: int) -> nn.Module:
        if isinstance(layer, nn.Sequential):
            return spconv.SparseSequential(*(twin(part, level) for part in layer))
        if isinstance(layer, Conv3d | ConvTranspose3d):
            return _convolution_like(spconv, layer, level)
        if isinstance(layer, BatchNorm):
            return copy.deepcopy(layer.norm)
        if isinstance(layer, ReLU):
            return nn.ReLU(inplace=True)
        return layer if isinstance(layer, nn.Identity) else Residual(layer, level)

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            levels_up = range(len(model.encoders) - 1, -1, -1)
            stages_down = enumerate([model.stem, *model.encoders])
            self.encoders = nn.ModuleList(twin(stage, level) for level, stage in stages_down)
            self.upsamplers = nn.ModuleList(map(twin, model.upsamplers, levels_up))
            self.decoders = nn.ModuleList(map(twin, model.decoders, levels_up))
            self.head = twin(model.head, 0)

        def forward(self, x: Any) -> Tensor:
            skips = []
            for encoder in self.encoders:
                x = encoder(x)
                skips.append(x.features)
            for upsample, decoder, skip in zip(self.upsamplers, self.decoders, skips[-2::-1], strict=True):
                x = upsample(x)
                x = decoder(x.replace_feature(torch.cat([x.features, skip], 1)))
            return self.head(x.features)

    return UNet().to(model.head.weight.device)
