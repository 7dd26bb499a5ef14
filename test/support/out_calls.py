"""For the layers whose functions write into tensors that the caller allocates."""

import torch

from support import box_oracles


def ints(*shape, fill=0):
    return torch.full(shape, fill, dtype=torch.int32)


def counts_of(*sizes):
    return torch.tensor(sizes, dtype=torch.int32)


def called(device, function, *arguments, **keywords):
    """Its tensors after a call on the device."""
    moved = [value.to(device, copy=True) if torch.is_tensor(value) else value for value in arguments]
    function(*moved, **keywords)
    return [value.cpu() for value in moved if torch.is_tensor(value)]


def pooled_by_loops(rois, points, features, grid, room, method, margin):
    inside, local = box_oracles.holds(points, rois, margin), box_oracles.local_points(points, rois)
    cells = {}
    for roi, row in inside.nonzero().tolist():
        place = (local[roi, row] / rois[roi, 3:6] + 0.5) * torch.tensor(grid)
        cell = [min(max(int(along), 0), size - 1) for along, size in zip(place, grid, strict=True)]
        cells.setdefault((roi, *cell), []).append(row)
    out = features.new_zeros(len(rois), *grid, features.shape[1])
    argmax, members = ints(*out.shape, fill=-1), ints(len(rois), *grid, room + 1)
    for cell, rows in cells.items():
        rows = torch.tensor(rows[:room])
        members[cell][: len(rows) + 1] = torch.tensor([len(rows), *rows])
        largest, winners = features[rows].max(0)
        out[cell], argmax[cell] = largest if method == 0 else features[rows].mean(0), rows[winners]
    return out, argmax, members
