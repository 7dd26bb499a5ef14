"""Pickles name a class by its private module. This keeps the paths of earlier releases importable."""

import sys
from collections.abc import Mapping
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# For each module that is gone, where its classes are now.
MOVED = {
    "sparse._geometry": {"Geometry": "topology.kernel:BoxKernel"},
    "compat.MinkowskiEngine._field": {"TensorField": "compat.MinkowskiEngine._sparse_tensor:TensorField"},
    "compat._level": {
        "Layout": "compat._common.coords:CoordsFormat",
        "Level": "compat._common.coords:CoordsBinding",
    },
    "compat._torchsparse.conv": {
        "Conv3dBase": "compat._torchsparse.convolution:Conv3dBase",
        "Origin": "compat._torchsparse.caches:ForwardLayer",
        "Placement": "compat._torchsparse.caches:Grid",
    },
    "compat.spconv.pytorch._window": {
        "Keyed": "compat.spconv.pytorch._sliding:IndiceData",
        "Window": "compat.spconv.pytorch._sliding:Window",
    },
}


class _MovedModule(ModuleType):
    def __init__(self, name: str, places: Mapping[str, str]) -> None:
        super().__init__(name)
        self._places = places

    def __getattr__(self, name: str) -> Any:
        if name not in self._places:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return resolve_name(f"points_kernels.{self._places[name]}")


def keep_old_paths(package: str) -> None:
    """A package that has lost a module calls this as it is imported."""
    for path, places in MOVED.items():
        name = f"points_kernels.{path}"
        if name.startswith(f"{package}."):
            sys.modules[name] = _MovedModule(name, places)
