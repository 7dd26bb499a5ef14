"""Puts layers in the place of their originals."""

import sys
from importlib import import_module

from .._core.checks import Checker
from ._finder import EXTENSION, FINDER, Answer
from ._registry import LAYERS, answers_for


def install(*layers: str) -> None:
    """Makes `import` find each drop-in layer, with its submodules, under the original library's name.

    Call it before the model's files are imported. Installing a layer again does nothing.

    Args:
        layers: Any of `"MinkowskiEngine"`, `"chamfer"`, `"emd"`, `"flash_attn"`, `"knn_cuda"`, `"kpconv"`,
            `"mmcv"`, `"pcdet_ops"`, `"pointgroup_ops"`, `"pointnet2_ops"`, `"pointnet2._ext"`, `"pointops"`,
            `"pvcnn"`, `"pyg_lib"`, `"pytorch3d"`, `"torch_cluster"`, `"torch_points_kernels"` and
            `"torch_scatter"`; either `"spconv"` (2) or `"spconv_legacy"` (1.x);
            and either `"torchsparse"` (2.1) or `"torchsparse_legacy"` (1.4 and 2.0).

    Raises:
        ImportError: The original, or its other layer, is already imported; or
            `torch_geometric` is, and needed the layer then. Nothing is installed.
    """
    answers = answers_for(Checker("install"), layers)
    modules = {name: ours for name, ours in answers.items() if not name.startswith(EXTENSION)}
    for original, ours in modules.items():
        _check_name_is_free(original, ours)
    for layer in LAYERS.values():
        if layer.name in layers and layer.pyg_flag:
            _check_pyg_has_not_given_up(layer.name, layer.pyg_flag)
    FINDER.add(answers)
    for original in modules:
        if "." not in original:  # a child waits for its parent, whose import may be slow
            import_module(original)


def _check_name_is_free(original: str, ours: Answer) -> None:
    found = sys.modules.get(original)
    if found is None:
        sys.modules.pop(original, None)  # an entry of None would block the import
    elif found is not sys.modules.get(ours.module) and not ours.gives_way:
        raise ImportError(
            f"install: {original!r} is already imported, as {found!r}. Install one layer for it, before"
            " anything imports it"
        )


def _check_pyg_has_not_given_up(layer: str, flag: str) -> None:
    if not getattr(sys.modules.get("torch_geometric.typing"), flag, True):
        raise ImportError(
            f"install: torch_geometric is already imported, and looks for {layer} only once. Install the"
            " layer before anything imports torch_geometric"
        )
