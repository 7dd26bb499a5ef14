"""A norm and a ReLU, fused with the maximum over neighbours that follows. For eager mode."""

from typing import Any

from torch import Tensor

from .._core.library import define
from .norm import EPILOGUE_SCHEMA


@define(f"normalise_max(Tensor x, {EPILOGUE_SCHEMA}) -> (Tensor, Tensor)")
def normalise_max(x: Tensor, *epilogue: Any) -> tuple[Tensor, Tensor]:
    """The maximum over `K` of an `Epilogue` of `[M, K, C]`, and the values of `x` that won."""
    return x.new_empty(x.shape[0], x.shape[2]), x.new_empty(x.shape[0], x.shape[2])


@define(
    "normalise_max_grad(Tensor grad, Tensor x, Tensor winners, Tensor mean, Tensor variance, Tensor? weight,"
    " Tensor? bias, float eps, Tensor grad_weight, Tensor grad_bias) -> Tensor"
)
def normalise_max_grad(grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """Of `x`, under its own statistics. `batch_norm_grad` of the winners gives the last two arguments."""
    return x.new_empty(x.shape)
