"""Runs of equal values."""

import torch
from torch import Tensor


def places_in_runs(ascending: Tensor) -> Tensor:
    """How many equal values come before each one."""
    return torch.arange(len(ascending), device=ascending.device) - torch.searchsorted(ascending, ascending)
