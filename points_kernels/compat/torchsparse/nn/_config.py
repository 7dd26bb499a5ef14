"""Convolution settings. Only a config's `kmap_mode` and `downsample_mode` change any result."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...._core.checks import Checker

KMAP_MODES = ("hashmap_on_the_fly", "hashmap")
DOWNSAMPLE_MODES = ("spconv", "minkowski")


class ConvMode(enum.Enum):
    mode0 = 0
    mode1 = 1
    mode2 = 2


class Dataflow(enum.Enum):
    ImplicitGEMM = 0
    GatherScatter = 1
    FetchOnDemand = 2


class Config(dict[str, Any]):
    """A dictionary whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"a convolution config has no field {name!r}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def copy(self) -> "Config":
        return Config(self)


class Modes(NamedTuple):
    kmap_mode: str = KMAP_MODES[0]
    downsample_mode: str = DOWNSAMPLE_MODES[0]

    @staticmethod
    def of(check: Checker, config: Mapping[str, Any]) -> "Modes":
        fields = get_default_conv_config()
        if unknown := config.keys() - fields.keys():
            raise check.error(f"config may hold {', '.join(fields)}; got {', '.join(sorted(unknown))}")
        fields.update(config)
        return Modes(
            check.choice("config.kmap_mode", fields.kmap_mode, KMAP_MODES),
            check.choice("config.downsample_mode", fields.downsample_mode, DOWNSAMPLE_MODES),
        )


_settings = Config(Modes()._asdict(), conv_mode=ConvMode.mode0, config=None)


def get_default_conv_config(conv_mode: ConvMode = ConvMode.mode0, training: bool = False) -> Config:
    """A new config, to edit and then give to a layer or to `set_global_conv_config`."""
    return Config(
        Modes()._asdict(),
        dataflow=Dataflow.ImplicitGEMM,
        ifsort=False,
        split_mask_num=1,
        split_mask_num_bwd=3,
        epsilon=0.0,
        mm_thresh=0,
        FOD_fusion=True,
    )


def get_global_conv_config() -> Mapping[str, Any] | None:
    return _settings.config


def set_global_conv_config(conv_config: Mapping[str, Any]) -> None:
    """Applies to every layer without a config of its own."""
    Modes.of(Checker("set_global_conv_config"), conv_config)
    _settings.config = conv_config


def clear_global_conv_config() -> None:
    _settings.config = None


def _store(name: str, value: object, options: tuple[object, ...]) -> None:
    if value not in options:
        raise AssertionError(f"set_{name}: {name} must be one of {options}, got {value!r}")
    _settings[name] = value


def get_conv_mode() -> ConvMode:
    return ConvMode(_settings.conv_mode)


def set_conv_mode(conv_mode: ConvMode | int) -> None:
    _store("conv_mode", conv_mode, (0, 1, 2, *ConvMode))


def get_kmap_mode() -> str:
    return _settings.kmap_mode


def set_kmap_mode(kmap_mode: str) -> None:
    """Only stores the value, as in torchsparse's source. A config is what changes the layers."""
    _store("kmap_mode", kmap_mode, KMAP_MODES)


def get_downsample_mode() -> str:
    return _settings.downsample_mode


def set_downsample_mode(downsample_mode: str) -> None:
    """Only stores the value, as in torchsparse's source. A config is what changes the layers."""
    _store("downsample_mode", downsample_mode, DOWNSAMPLE_MODES)
