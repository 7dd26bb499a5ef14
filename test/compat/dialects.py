"""Writes one test for both torchsparse dialects, and states their convolution plainly."""

import itertools
import math

import pytest
import torch

from points_kernels.compat import torchsparse, torchsparse_legacy
from support.clouds import voxel_coords

both_dialects = pytest.mark.parametrize("ts", [torchsparse, torchsparse_legacy], ids=["2.1", "legacy"])


def triple(value):
    return (value,) * 3 if isinstance(value, int) else tuple(value)


def written(ts, sites, stride=1):
    """Batch-first `sites`, in units of the stride, as the dialect writes them."""
    if ts is torchsparse:
        return sites.clone()
    return torch.cat([sites[:, 1:] * sites.new_tensor(triple(stride)), sites[:, :1]], dim=1)


def sites_of(x):
    coords = x.C.cpu()
    if isinstance(x, torchsparse.SparseTensor):
        return coords
    return torch.cat([coords[:, 3:], coords[:, :3] // coords.new_tensor(x.s)], dim=1)


def random_tensor(ts, rows=80, channels=3, stride=1, side=6, dtype=torch.float32, device="cpu"):
    feats = torch.randn(rows, channels).to(dtype)
    return ts.SparseTensor(feats, written(ts, voxel_coords(rows, side), stride), stride).to(device)


def taps_of(kernel, size):
    """`[kx, ky, kz, Cin, Cout]`. x runs fastest in a kernel of odd volume, and z in any other."""
    kx, ky, kz = size = triple(size)
    rows = [
        x + kx * (y + ky * z) if math.prod(size) % 2 else z + kz * (y + ky * x)
        for x, y, z in itertools.product(*map(range, size))
    ]
    return kernel.reshape(-1, *kernel.shape[-2:])[rows].unflatten(0, size)


def reached(sites, size, stride, shift, keep=lambda site: True):
    """The sorted `o` for which `stride * o = site + shift(tap)`."""
    found = set()
    for (cloud, *site), tap in itertools.product(
        sites.tolist(), itertools.product(*map(range, triple(size)))
    ):
        cells = [
            divmod(c + shift(t, axis), s)
            for axis, (c, t, s) in enumerate(zip(site, tap, triple(stride), strict=True))
        ]
        if not any(rest for _, rest in cells) and keep([cell for cell, _ in cells]):
            found.add((cloud, *(cell for cell, _ in cells)))
    return torch.tensor(sorted(found), dtype=torch.int32).view(-1, 4)


def floored(sites, stride):
    return (sites // sites.new_tensor((1, *triple(stride)))).unique(dim=0)
