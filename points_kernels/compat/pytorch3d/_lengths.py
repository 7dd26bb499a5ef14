"""Padded `[B, P, D]` clouds, of which the first `lengths[b]` points are real."""

import math

import torch
from torch import Tensor

from ..._core.checks import Checker
from .._common.shortcuts import surely


def check_lengths(check: Checker, name: str, lengths: Tensor, points: Tensor) -> None:
    clouds, width, _ = points.shape
    valid = (check.indices(name, lengths, (clouds,)) >= 0) & (lengths <= width)
    check.contents(valid, f"{name} must be from 0 to the padded length, {width}", lengths.tolist)


def below(lengths: Tensor, width: int) -> Tensor:
    """`[B, width]`: which places are within each length."""
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def without_padding(points: Tensor, lengths: Tensor) -> Tensor:
    """Padding becomes NaN, which the native ops never pick or find, and which finds nothing."""
    if surely(lengths, lambda lengths: lengths.amin() == points.shape[1]):
        return points
    return torch.where(below(lengths, points.shape[1])[..., None], points, math.nan)
