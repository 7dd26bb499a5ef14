"""Inputs for the MinkowskiEngine layer, and its definitions written out over dictionaries of coordinates."""

from itertools import product

import numpy as np
import torch

from points_kernels.compat import MinkowskiEngine as ME


def random_tensor(ndim=3, stride=1, spacing=None, rows=24, clouds=2, channels=2, device="cpu", manager=None):
    """float64 features on both sides of zero, in no order. `spacing` is by default the tensor stride."""
    side = {1: 24, 2: 7, 3: 4}[ndim]
    cells = torch.randperm(clouds * side**ndim)[:rows]
    batch, *axes = torch.unravel_index(cells, (clouds, *[side] * ndim))
    positions = (torch.stack(axes, 1) - side // 2) * torch.tensor(stride if spacing is None else spacing)
    coordinates = torch.cat([batch[:, None], positions], 1).int()
    features = torch.randn(rows, channels, dtype=torch.float64)
    return ME.SparseTensor(features, coordinates, stride, coordinate_manager=manager, device=device)


def table_of(x):
    return dict(zip(map(tuple, x.C.tolist()), x.F.detach().cpu(), strict=True))


def assert_holds(x, expected):
    """`x` has exactly the sites and features of the dictionary `expected`."""
    assert len(x) == len(expected)
    torch.testing.assert_close(table_of(x), expected)


def cube(size, spacing):
    """The offsets, with the first axis fastest."""
    axes = [
        [(tap - taps // 2 * (taps % 2)) * gap for tap in range(taps)]
        for taps, gap in zip(size, spacing, strict=True)
    ]
    return [offset[::-1] for offset in product(*axes[::-1])]


def cross(size, spacing):
    offsets = [(0,) * len(size)]
    for axis, (taps, gap) in enumerate(zip(size, spacing, strict=True)):
        steps = np.roll(np.arange(taps) - taps // 2, -(taps // 2))[1:]
        offsets += [tuple((np.eye(len(size), dtype=int)[axis] * step * gap).tolist()) for step in steps]
    return offsets


def moved(site, offset, sign=1):
    return site[0], *(value + sign * step for value, step in zip(site[1:], offset, strict=True))


def floored(site, stride):
    return site[0], *(int(value // step * step) for value, step in zip(site[1:], stride, strict=True))


def convolved(x, sites, offsets, kernel, transposed=False):
    table, kernel = table_of(x), kernel.detach().cpu()
    zero, sign = kernel.new_zeros(kernel.shape[1]), -1 if transposed else 1
    return {
        site: sum(
            table.get(moved(site, offset, sign), zero) @ tap
            for offset, tap in zip(offsets, kernel, strict=True)
        )
        for site in sites
    }
