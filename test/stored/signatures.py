"""Describes every public call as data, so that a later release can be held to an earlier one's."""

import enum
import inspect
import pkgutil
import sys
from importlib import import_module

from torch import nn

NATIVE = [f"points_kernels{suffix}" for suffix in ("", ".sparse", ".nn", ".models", ".io", ".compat")]
OPERATORS = ("add__", "sub__", "mul__", "len__", "getitem__")


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("points_kernels")


def parameters(function):
    """The name, kind and default of each. A required one has the default None, and others a repr."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _members(cls):
    for key in sorted({key for base in cls.__mro__ if _is_ours(base) for key in vars(base)}):
        if key == "__init__" or key.endswith(OPERATORS) or not key.startswith("_"):
            yield key


def _names(module):
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    values = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    in_a_layer = [n for n, v in values.items() if getattr(v, "__module__", "").startswith(NATIVE[-1])]
    return sorted([*in_a_layer, *(n for n, v in values.items() if isinstance(v, bool | int | float | str))])


def public_modules():
    """Each path that can be imported, with the module that answers for it."""
    compat = import_module(NATIVE[-1])
    for found in pkgutil.walk_packages(compat.__path__, f"{compat.__name__}."):
        import_module(found.name)
    layers = [path for path in sys.modules if path.startswith(f"{compat.__name__}.") and "._" not in path]
    return {path: import_module(path) for path in [*NATIVE, *sorted(layers)]}


def _classes_in_models():
    """The paths under which `torch.save(model)` can name a class."""
    pending, found = [nn.Module, enum.Enum], set()
    while pending:
        cls = pending.pop()
        pending += type.__subclasses__(cls)
        if _is_ours(cls):
            found.add(f"{cls.__module__}:{cls.__qualname__}")
    return dict.fromkeys(sorted(found))


def describe():
    """`aliases` maps a path to the module that it repeats. `names` holds parameters, or None for a value."""
    aliases, names, described = {}, {}, set()

    def add(name, value):
        names[name] = parameters(value) if inspect.isfunction(value) and _is_ours(value) else None

    for path, module in public_modules().items():
        if module.__name__ != path:
            aliases[path] = module.__name__
            continue
        for name in _names(module):
            value = getattr(module, name)
            add(f"{path}:{name}", value)
            if inspect.isclass(value) and value not in described:
                described.add(value)
                for key in _members(value):
                    add(f"{path}:{name}.{key}", getattr(value, key))
    return {"aliases": aliases, "names": names, "classes": _classes_in_models()}
