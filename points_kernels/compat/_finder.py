"""Answers `import` for the originals' names, and loads a layer only once it is asked for.

The `run` command loads this file by its path, before torch is wanted, so it imports nothing of the package.
"""

import functools
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

EXTENSION = "load:"  # precedes a name that is given to `cpp_extension.load`, and not to `import`
_CPP_EXTENSION = "torch.utils.cpp_extension"
_ANNOUNCED = "POINTS_KERNELS_RUN_ANNOUNCED"  # in the environment, so that workers do not repeat the line

# Imports a real module in its own way. It gets the module, and the function that executes it.
Hook = Callable[[ModuleType, Callable[[ModuleType], None]], None]


def announced_layers() -> list[str]:
    """Those that have come unasked, in this process or one above it."""
    return os.environ.get(_ANNOUNCED, "").split()


class Answer(NamedTuple):
    module: str
    """The full name of our module."""
    gives_way: bool = False
    """Whether a real module wins. For an extension, whether a CUDA toolkit that could compile it does."""
    makes_parents: bool = True
    """Whether empty packages stand in for its parents, if those are missing."""
    unasked: str = ""
    """The name of its layer, if nobody asked for that. It is then announced on stderr."""

    def load(self, name: str) -> ModuleType:
        announced = announced_layers()
        if self.unasked and self.unasked not in announced:
            os.environ[_ANNOUNCED] = " ".join([*announced, self.unasked])
            print(f"points_kernels: the {self.unasked} layer stands in for {name}", file=sys.stderr)
        return import_module(self.module)


class _LayerLoader(Loader):
    def __init__(self, answer: Answer) -> None:
        self._answer = answer

    def exec_module(self, module: ModuleType) -> None:
        """`import` hands back what it then finds in `sys.modules`, so both names give one module."""
        self._answer.load(module.__name__)
        ours = self._answer.module
        # The submodules go in now. Imported later, `knn` would be bound over the function of that name.
        for name, found in list(sys.modules.items()):
            if name == ours or name.startswith(f"{ours}."):
                sys.modules[module.__name__ + name.removeprefix(ours)] = found


class _HookedLoader:
    """A real module's loader, until that module is executed."""

    def __init__(self, real: Any, hook: Hook) -> None:
        self._real, self._hook = real, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._real
        self._hook(module, self._real.exec_module)


def _is_importable(spec: ModuleSpec) -> bool:
    """False for a mere folder of sources or of data, which Python would import as an empty package."""
    if spec.loader is not None or spec.submodule_search_locations is None:
        return True
    folders = map(Path, spec.submodule_search_locations)
    return any(not (folder / "setup.py").exists() and any(folder.rglob("*.py")) for folder in folders)


class _Finder(MetaPathFinder):
    def __init__(self) -> None:
        self.layers: dict[str, Answer] = {}  # by the original's import path
        self.hooks: dict[str, Hook] = {}  # by the name of a real module

    def add(self, answers: Mapping[str, Answer]) -> None:
        for name, answer in answers.items():
            if not answer.unasked or self.layers.get(name, answer).unasked:  # what was asked for stays
                self.layers[name] = answer
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        if any(answer.unasked for answer in answers.values()):
            self.hooks["torch_geometric.typing"] = self._import_pyg
        if _CPP_EXTENSION not in self.hooks and any(name.startswith(EXTENSION) for name in answers):
            self.hooks[_CPP_EXTENSION] = self._import_cpp_extension
            if _CPP_EXTENSION in sys.modules:
                self._import_cpp_extension(sys.modules[_CPP_EXTENSION], lambda module: None)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        find_real = functools.partial(self._find_real, name, path, target)
        if answer := self.layers.get(name):
            if answer.gives_way and (real := find_real()) and _is_importable(real):
                return real
            return ModuleSpec(name, _LayerLoader(answer), is_package=True)
        if name in self.hooks and (real := find_real()) and real.loader:
            real.loader = _HookedLoader(real.loader, self.hooks[name])  # type: ignore[assignment]
            return real
        if name == "points_kernels":  # `run` may have been started in a source folder
            return find_real() or PathFinder.find_spec(name, [str(Path(__file__).parents[2])])
        if self._children_of(name):  # the real package where there is one, and otherwise an empty one
            return find_real() or ModuleSpec(name, None, is_package=True)
        parent = name.rpartition(".")[0]
        if path == [] and (supplied := self._children_of(parent)):
            raise ModuleNotFoundError(
                f"No module named {name!r}: points_kernels supplies only {', '.join(supplied)}, and the rest"
                f" of {parent} is not installed",
                name=name,
            )
        return None

    def find_distributions(self, context: Any = None) -> list[Any]:
        """Some releases of transformers raise `KeyError` for a package that belongs to no distribution."""
        if context is not None and (context.name or context.path is not sys.path):
            return []
        from importlib.metadata import Distribution

        names = [name for name, ours in self.layers.items() if name.isidentifier() and not ours.unasked]
        files = {"METADATA": "Name: points-kernels-layers\nVersion: 0\n", "top_level.txt": "\n".join(names)}

        class Layers(Distribution):
            def read_text(self, filename: str) -> str | None:
                return files.get(filename)

            def locate_file(self, path: Any) -> Any:
                return Path(__file__).parent / path

        return [Layers()] if names else []

    def _find_real(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None
    ) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        return next(filter(None, specs), None)

    def _children_of(self, parent: str) -> list[str]:
        prefix = f"{parent}."
        return [name for name, ours in self.layers.items() if name.startswith(prefix) and ours.makes_parents]

    def _import_cpp_extension(self, module: Any, execute: Callable[[ModuleType], None]) -> None:
        def answering(compile_and_load: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(compile_and_load)
            def load(name: str, *args: Any, **kwargs: Any) -> Any:
                answer = self.layers.get(EXTENSION + name)
                if answer is None or (answer.gives_way and module.CUDA_HOME):
                    return compile_and_load(name, *args, **kwargs)
                return answer.load(name)

            return load

        execute(module)
        module.load, module.load_inline = answering(module.load), answering(module.load_inline)

    def _import_pyg(self, typing: Any, execute: Callable[[ModuleType], None]) -> None:
        """PyG changes course for each package that it finds. Of unasked layers it gets only the point ops."""
        unasked = {name: answer for name, answer in self.layers.items() if answer.unasked}
        if "torch_cluster" in unasked:
            warnings.filterwarnings("ignore", "'torch-cluster' is no longer necessary")
        if "torch_scatter" in unasked:
            del self.layers["torch_scatter"]
        try:
            execute(typing)
        finally:
            self.layers.update(unasked)
        if "pyg_lib" in unasked and unasked["pyg_lib"].module in sys.modules:
            typing.WITH_PYG_LIB = False  # it stands for the graph ops; each point op has a flag of its own


FINDER = _Finder()
