"""Puts layers in the place of their originals."""

import sys
from importlib import import_module

from .._core.checks import Checker
from ._finder import FINDER
from ._registry import LAYERS, Layer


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
        raise check.error(f"name at least one of {', '.join(map(repr, LAYERS))}")
    chosen: dict[str, Layer] = {}
    for name in layers:
        layer = LAYERS[check.choice("layer", name, tuple(LAYERS))]
        rival = chosen.setdefault(layer.replaces, layer)
        if rival is not layer:
            raise check.error(f"both {rival.name} and {name} import as {layer.replaces!r}; name only one")
    for layer in chosen.values():
        _check_name_is_free(layer)
    for layer in chosen.values():
        FINDER.add(layer)
        if "." not in layer.replaces:  # a child waits for its parent, whose import may be slow
            import_module(layer.replaces)


def _check_name_is_free(layer: Layer) -> None:
    found = sys.modules.get(layer.replaces)
    if found is None:
        sys.modules.pop(layer.replaces, None)  # an entry of None would block the import
    elif found is not sys.modules.get(layer.package):
        raise ImportError(
            f"install: {layer.replaces!r} is already imported, as {found!r}. Install one layer for it, before"
            " anything imports it"
        )
