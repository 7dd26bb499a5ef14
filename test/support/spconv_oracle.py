"""spconv 1.x's pairs, found one input and tap at a time, and the sums over them."""

import itertools

import torch
from torch.testing import assert_close

SHAPE = [7, 6, 5]


def random_indices(ndim=3, *, shuffled=True):
    indices = (torch.rand(2, *SHAPE[:ndim]) < 0.3).nonzero().int()
    return indices[torch.randperm(len(indices))] if shuffled else indices


def find_pairs(indices, size, stride=1, padding=0, dilation=1, *, subm=False, transposed=False):
    """The output's indices, its shape, and for each tap a list of (input row, output row)."""
    ndim = indices.shape[1] - 1
    size, stride, padding, dilation = (
        torch.tensor(v).expand(ndim) for v in (size, stride, padding, dilation)
    )
    shape = torch.tensor(SHAPE[:ndim])
    if subm:
        stride, padding = torch.ones_like(size), size // 2
    elif transposed:
        shape = (shape - 1) * stride - 2 * padding + size
    else:
        shape = (shape + 2 * padding - dilation * (size - 1) - 1) // stride + 1
    reached = []
    for tap in itertools.product(*map(range, size)):
        offset = torch.tensor(tap) * dilation - padding
        places = indices[:, 1:] * stride + offset if transposed else (indices[:, 1:] - offset) / stride
        inside = ((places >= 0) & (places < shape) & (places % 1 == 0)).all(1).tolist()
        sites = torch.cat([indices[:, :1], places.int()], 1).tolist()
        reached.append([(row, tuple(site)) for row, site in enumerate(sites) if inside[row]])
    sites = map(tuple, indices.tolist()) if subm else sorted({site for tap in reached for _, site in tap})
    rows = {site: row for row, site in enumerate(sites)}
    pairs = [[(source, rows[site]) for source, site in tap if site in rows] for tap in reached]
    return torch.tensor(list(rows), dtype=torch.int32), shape.tolist(), pairs


def swapped(pairs):
    return [[(target, source) for source, target in tap] for tap in pairs]


def with_own_tap(pairs, tap, rows):
    return [*pairs[:tap], [(row, row) for row in range(rows)], *pairs[tap + 1 :]]


def convolve(features, weight, pairs, outputs):
    """`weight` is `[*kernel_size, Cin, Cout]`, and may have taps to spare."""
    out = features.new_zeros(outputs, weight.shape[-1])
    for matrix, tap in zip(weight.flatten(0, -3), pairs, strict=False):
        sources, targets = torch.tensor(tap, dtype=torch.int64).view(-1, 2).T
        out = out.index_add(0, targets, features[sources] @ matrix)
    return out


def max_pool(features, pairs, outputs):
    """Each maximum starts from zero."""
    sources, targets = torch.tensor([pair for tap in pairs for pair in tap]).T
    index = targets[:, None].expand(-1, features.shape[1])
    return features.new_zeros(outputs, features.shape[1]).scatter_reduce(0, index, features[sources], "amax")


def assert_table_lists(table, counts, pairs):
    """`table` is `[2, taps, N]`."""
    assert table.dtype == counts.dtype == torch.int32 and counts.tolist() == list(map(len, pairs))
    for slots, tap in zip(table.permute(1, 2, 0).tolist(), pairs, strict=True):
        assert sorted(map(tuple, slots[: len(tap)])) == sorted(tap)
        assert all(slot == [-1, -1] for slot in slots[len(tap) :])


def assert_same_with_gradients(actual, expected, inputs):
    grad = torch.randn_like(expected)
    assert_close(actual.cpu(), expected)
    assert_close(
        torch.autograd.grad(actual, inputs, grad.to(actual.device)),
        torch.autograd.grad(expected, inputs, grad),
    )
