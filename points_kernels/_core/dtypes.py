"""Which dtypes the ops take, and in which they compute."""

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, *INDICES)
POSITIONS = FLOATS + INTEGERS


def acc_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are accumulated."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def distance_dtype(*points: Tensor) -> torch.dtype:
    """The dtype in which distances between these positions are measured."""
    narrow = all(p.dtype.is_floating_point and p.dtype != torch.float64 for p in points)
    return torch.float32 if narrow else torch.float64


def widen_positions(*points: Tensor) -> list[Tensor]:
    """Detached positions, all in their `distance_dtype`."""
    dtype = distance_dtype(*points)
    return [p.detach().to(dtype) for p in points]


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The active autocast dtype, if there is one, and otherwise the tensor's. float64 is left alone."""
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else None
    if device is None or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return tensor.dtype
    return torch.get_autocast_dtype(device)


def autocast(tensor: Tensor) -> Tensor:
    return tensor.to(autocast_dtype(tensor))
