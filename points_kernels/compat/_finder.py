"""Answers `import` for the originals' names, and loads a layer only once it is asked for."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from ._registry import Layer


class _LayerLoader(Loader):
    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def exec_module(self, module: ModuleType) -> None:
        """`import` hands back what it then finds in `sys.modules`, so both names give one module."""
        package = self._layer.package
        import_module(package)
        # The submodules go in now. Imported later, `knn` would be bound over the function of that name.
        for name, found in list(sys.modules.items()):
            if name == package or name.startswith(f"{package}."):
                sys.modules[self._layer.replaces + name.removeprefix(package)] = found


class _Finder(MetaPathFinder):
    def __init__(self) -> None:
        self.layers: dict[str, Layer] = {}  # by the name that each replaces

    def add(self, layer: Layer) -> None:
        self.layers[layer.replaces] = layer
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self.layers:
            return ModuleSpec(name, _LayerLoader(self.layers[name]), is_package=True)
        if not any(replaced.startswith(f"{name}.") for replaced in self.layers):
            return None
        # A parent of a layer: the real package where there is one, and otherwise an empty one.
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        return next(filter(None, others), ModuleSpec(name, None, is_package=True))


FINDER = _Finder()
