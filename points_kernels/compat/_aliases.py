"""Gives a layer the shape of its original's module tree."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from ._registry import LAYERS


def bind_aliases(layer_name: str) -> None:
    """Makes each alias importable, and an attribute of its parent unless that name is taken."""
    layer = LAYERS[layer_name]
    for path, aliases in layer.aliases.items():
        module = import_module(f".{path}", layer.package)
        for alias in aliases:
            sys.modules[f"{module.__name__}.{alias}"] = module
            vars(module).setdefault(alias.rpartition(".")[2], module)


class _CallableModule(ModuleType):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, self.__name__.rpartition(".")[2])(*args, **kwargs)


def make_callable(name: str) -> None:
    """Makes calling module `name` call its function of the same name."""
    sys.modules[name].__class__ = _CallableModule
