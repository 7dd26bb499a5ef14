"""The table of layers. Installing, lazy loading and the tests all read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Layer:
    name: str
    """Its folder in `compat`, and what `install` calls it."""
    replaces: str
    """The original's import path. It may be a child of a package that stays real, as `pytorch3d.ops` is."""
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For a module of the layer ("" is its top), the submodules over which the original spread its names."""

    @property
    def package(self) -> str:
        return f"{__package__}.{self.name}"


_FUNCTIONAL = (
    "activation",
    "conv",
    "count",
    "crop",
    "devoxelize",
    "downsample",
    "hash",
    "pooling",
    "query",
    "voxelize",
)
_UTILS = ("collate", "quantize", "tune", "utils")
_TORCHSPARSE_1 = {
    "": ("operators", "version"),
    "backbones": ("modules", "modules.blocks", "resnet", "unet"),
    "nn": (
        "modules",
        "modules.activation",
        "modules.bev",
        "modules.conv",
        "modules.crop",
        "modules.norm",
        "modules.pooling",
    ),
    "nn.functional": _FUNCTIONAL,
    "nn.utils": ("apply", "kernel"),
    "utils": _UTILS,
}
_TORCHSPARSE_2 = _TORCHSPARSE_1 | {
    "nn.functional": (*_FUNCTIONAL, "conv_config", "conv_mode", "conv.conv_config", "conv.conv_mode"),
    "utils": (*_UTILS, "to_dense"),
}

LAYERS = {
    layer.name: layer
    for layer in (
        Layer("spconv", replaces="spconv"),
        Layer("torch_points_kernels", replaces="torch_points_kernels"),
        Layer("torchsparse", replaces="torchsparse", aliases=_TORCHSPARSE_2),
        Layer("torchsparse_legacy", replaces="torchsparse", aliases=_TORCHSPARSE_1),
    )
}
