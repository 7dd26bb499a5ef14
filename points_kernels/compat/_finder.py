"""Answers `import` for the originals' names, and loads a layer only once it is asked for.

The `run` command loads this file by its path, before torch is wanted, so it imports nothing of the package.
"""

import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

FALLBACK = "?"  # follows the name of a module of ours that gives way to a real one


class _LayerLoader(Loader):
    def __init__(self, ours: str) -> None:
        self._ours = ours

    def exec_module(self, module: ModuleType) -> None:
        """`import` hands back what it then finds in `sys.modules`, so both names give one module."""
        import_module(self._ours)
        # The submodules go in now. Imported later, `knn` would be bound over the function of that name.
        for name, found in list(sys.modules.items()):
            if name == self._ours or name.startswith(f"{self._ours}."):
                sys.modules[module.__name__ + name.removeprefix(self._ours)] = found


class _Finder(MetaPathFinder):
    def __init__(self) -> None:
        self.layers: dict[str, str] = {}  # from an original's import path to that of our module

    def add(self, layers: Mapping[str, str]) -> None:
        self.layers.update(layers)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if ours := self.layers.get(name):
            real = self._find_real(name, path, target) if ours.endswith(FALLBACK) else None
            return real or ModuleSpec(name, _LayerLoader(ours.removesuffix(FALLBACK)), is_package=True)
        if self._children_of(name):  # the real package where there is one, and otherwise an empty one
            return self._find_real(name, path, target) or ModuleSpec(name, None, is_package=True)
        parent = name.rpartition(".")[0]
        if path == [] and (supplied := self._children_of(parent)):
            raise ModuleNotFoundError(
                f"No module named {name!r}: points_kernels supplies only {', '.join(supplied)}, and the rest"
                f" of {parent} is not installed",
                name=name,
            )
        return None

    def _find_real(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None
    ) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        return next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)

    def _children_of(self, parent: str) -> list[str]:
        return [name for name in self.layers if name.startswith(f"{parent}.")]


FINDER = _Finder()
