"""Inputs that many tests share."""

import torch
from torch.utils._pytree import tree_map_only

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
NON_FINITE = torch.tensor([float("nan"), float("inf"), -float("inf")])


def lattice(count):
    """Shuffled, with a spacing that floats cannot hold, so that rounding decides its many near ties."""
    side = torch.arange(int(count ** (1 / 3)) + 1) * 0.1
    points = torch.cartesian_prod(side, side, side)
    return points[torch.randperm(len(points))[:count]]


def with_non_finite(count):
    points, spoilt = torch.rand(count, 3), torch.randperm(count)[: count // 5]
    points[spoilt, spoilt % 3] = NON_FINITE[spoilt // 3 % 3]
    return points


def with_outlier(count):
    return torch.rand(count, 3).index_fill(0, torch.tensor([count // 2]), 1e6)


KINDS = {
    "random": lambda count: torch.rand(count, 3),
    "lattice": lattice,
    "line": lambda count: torch.rand(count, 1) * torch.tensor([3.0, 0, 0]),
    "coincident": lambda count: torch.rand(5, 3)[torch.randint(5, (count,))],
    "outlier": with_outlier,
    "non-finite": with_non_finite,
    "overflowing": lambda count: torch.randn(count, 3) * 10 ** (torch.rand(count, 1) * 75 - 38),
    "georeferenced": lambda count: lattice(count).double() + torch.tensor([7e5, 6.26e6, 100]),
}


def batch_of(sizes):
    return torch.repeat_interleave(torch.tensor(sizes))


def voxel_coords(count, side=7, clouds=2):
    """Distinct sites in no order, on both sides of zero."""
    cells = torch.randperm(clouds * side**3)[:count]
    coords = torch.stack(torch.unravel_index(cells, (clouds, side, side, side)), dim=1)
    return (coords - torch.tensor([0, 3, 2, 4])).int()


def with_nan_for_infinity(results):
    """Which of the two a sum with an infinite term gives depends on how it is arranged."""
    return tree_map_only(torch.Tensor, lambda t: t.where(t.isfinite(), torch.nan), results)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def assert_rounded(actual, exact, dtype, terms=64):
    """`actual` is float64 `exact`, summed over about `terms` values in float32 or better, rounded once."""
    assert actual.dtype == dtype
    wide = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    scale = float(exact.detach().abs().max()) if exact.numel() else 0.0
    atol = terms**0.5 * wide * scale + torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=atol)
