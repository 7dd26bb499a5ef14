"""Gives a norm, an in-place ReLU and a convolution the memory of the native fused layers.

Models call those three one by one, so each runs at once. But while no caller has seen a norm's result, its
tensor remembers how that was made. The ReLU then joins the norm's backward pass, and the convolution keeps
the recipe in place of the result.
"""

import torch

from ..._core.torch_internals import edit_count, is_eager, saved_tensors_are_hooked
from ...ops.norm import Recipe


class Provenance:
    """Tensors that share their features share this too, so that all of them forget together."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe: Recipe | None = recipe
        self.edits = _edits(recipe)


def _edits(recipe: Recipe) -> list[int | None]:
    return [edit_count(tensor) for tensor in recipe.tensors() if tensor is not None]


def _recipes_serve() -> bool:
    # A checkpoint must save the same tensors in both its passes, whatever was seen between them.
    return torch.is_grad_enabled() and is_eager() and not saved_tensors_are_hooked()


def remember(recipe: Recipe | None) -> Provenance | None:
    return Provenance(recipe) if recipe is not None and _recipes_serve() else None


def forget(provenance: Provenance | None) -> None:
    if provenance is not None:
        provenance.recipe = None


def recall(provenance: Provenance | None) -> Recipe | None:
    """The recipe, if it still gives the same result and this call may use it."""
    if provenance is None or provenance.recipe is None or not _recipes_serve():
        return None
    return provenance.recipe if _edits(provenance.recipe) == provenance.edits else None
