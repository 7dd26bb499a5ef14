"""Makes modules importable under other names."""

import sys
from types import ModuleType
from typing import Any

from .._core.checks import Checker

_ORIGINAL_NAMES = {
    "spconv": "spconv",
    "torch_points_kernels": "torch_points_kernels",
    "torchsparse": "torchsparse",
    "torchsparse_legacy": "torchsparse",
}


def install(*layers: str) -> None:
    """Makes each layer, with its submodules, what `import` finds under the original library's name.

    Call it before the model's files are imported. Installing a layer again does nothing.

    Args:
        layers: `"torch_points_kernels"`, `"spconv"`, and either `"torchsparse"` (2.1) or
            `"torchsparse_legacy"` (1.4 and 2.0).

    Raises:
        ImportError: The original, or the other dialect, is already imported. Then no layer is installed.
    """
    check = Checker("install")
    if not layers:
        raise check.error(f"name at least one of {', '.join(map(repr, _ORIGINAL_NAMES))}")
    packages = {
        f"{__package__}.{layer}": _ORIGINAL_NAMES[check.choice("layer", layer, tuple(_ORIGINAL_NAMES))]
        for layer in layers
    }
    if len(set(packages.values())) < len(packages):
        raise check.error("both torchsparse dialects import as 'torchsparse'; name only one")
    for package, original in packages.items():
        if (found := sys.modules.get(original)) not in (None, sys.modules[package]):
            raise ImportError(
                f"install: {original!r} is already imported, as {found!r}. Install one layer for it, before"
                " anything imports it"
            )
    for name, module in list(sys.modules.items()):
        for package, original in packages.items():
            if name == package or name.startswith(f"{package}."):
                sys.modules[original + name.removeprefix(package)] = module


def alias_submodules(name: str, paths: str) -> None:
    """Lets module `name` answer for submodules of itself, over which the original spread its contents."""
    module = sys.modules[name]
    for path in paths.split():
        sys.modules[f"{name}.{path}"] = module
        vars(module).setdefault(path.rpartition(".")[2], module)


class _CallableModule(ModuleType):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, self.__name__.rpartition(".")[2])(*args, **kwargs)


def make_callable(name: str) -> None:
    """Makes calling module `name` call its function of the same name."""
    sys.modules[name].__class__ = _CallableModule
