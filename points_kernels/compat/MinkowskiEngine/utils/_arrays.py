"""The helpers take NumPy arrays and tensors alike."""

import numpy as np
import torch
from torch import Tensor

from ...._core.checks import Checker

Array = np.ndarray | Tensor


def as_tensor(check: Checker, name: str, value: Array) -> Tensor:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())  # torch cannot view a flipped or read-only array
    if not isinstance(value, Tensor):
        raise check.type_error(name, "a NumPy array or a Tensor", value)
    return value


def check_matrix(check: Checker, name: str, value: Array) -> None:
    if not isinstance(value, Array):
        raise check.type_error(name, "a NumPy array or a Tensor", value)
    if value.ndim != 2 or value.shape[1] == 0:
        raise check.error(f"{name} must have shape [N, D], got {list(value.shape)}")
