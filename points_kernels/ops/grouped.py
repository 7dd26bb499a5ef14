"""A linear layer over grouped points. For eager mode: it has no derivative of its own."""

from typing import Any

from torch import Tensor

from .._core.library import define
from .norm import EPILOGUE_SCHEMA


@define(
    "group_linear(Tensor xyz, Tensor centres, Tensor idx, float unit, Tensor? projected, Tensor weight,"
    f" {EPILOGUE_SCHEMA}) -> (Tensor, Tensor)"
)
def group_linear(
    xyz: Tensor,
    centres: Tensor,
    idx: Tensor,
    unit: float,
    projected: Tensor | None,
    weight: Tensor,
    *epilogue: Any,
) -> tuple[Tensor, Tensor]:
    """For each slot, `offset @ weight[:, :3].T + projected[idx]` through an `Epilogue`; and that offset."""
    return weight.new_empty(idx.numel(), weight.shape[0]), weight.new_empty(idx.numel(), 3)
