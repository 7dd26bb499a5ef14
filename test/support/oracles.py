"""Slow, plain statements of each op, which share no code with the package."""

import numpy as np
import torch
from torch.nn import functional


def squared_distances(x, y):
    """`[M, N]`, summed axis by axis with each step rounded; NaN where either point is not finite."""
    x, y = x.numpy(), y.numpy()
    total = np.zeros((len(y), len(x)), x.dtype)
    with np.errstate(all="ignore"):
        for axis in range(x.shape[1]):
            total += np.square(y[:, None, axis] - x[None, :, axis])
    total[~np.isfinite(y).all(1)] = total[:, ~np.isfinite(x).all(1)] = np.nan
    return total


def search(x, y, slots, radius=np.inf, nearest_first=True, batch_x=None, batch_y=None, inclusive=True):
    """Packed `(idx, dist2)`, padded with -1."""
    dist2 = squared_distances(x, y)
    inside = (np.less_equal if inclusive else np.less)(dist2, np.square(dist2.dtype.type(radius)))
    if batch_x is not None:
        inside &= (batch_y[:, None] == batch_x).numpy()
    idx, kept = np.full((len(y), slots), -1), np.full((len(y), slots), -1, dist2.dtype)
    for centre, row in enumerate(dist2):
        hits = np.flatnonzero(inside[centre])
        hits = (hits[np.argsort(row[hits], kind="stable")] if nearest_first else hits)[:slots]
        idx[centre, : len(hits)], kept[centre, : len(hits)] = hits, row[hits]
    return torch.from_numpy(idx), torch.from_numpy(kept)


def furthest_point_sample(xyz, count, start=0):
    usable = xyz.isfinite().all(1).numpy()
    gaps, picks = np.where(usable, np.inf, -1), []
    while len(picks) < count and gaps.max(initial=-1) >= 0:
        pick = start if not picks and usable[start] else int(gaps.argmax())
        gaps = np.fmin(gaps, squared_distances(xyz, xyz[pick, None])[0])
        gaps[pick] = -1
        picks.append(pick)
    return torch.tensor(picks + [-1] * (count - len(picks)), dtype=torch.int64)


def group(features, idx):
    """Indexing with a row of zeros at -1."""
    if features.dim() == 2:
        return functional.pad(features, (0, 0, 0, 1))[idx]
    padded = functional.pad(features, (0, 1))
    return torch.stack([cloud[:, rows] for cloud, rows in zip(padded, idx, strict=True)])


def interpolate(features, idx, weight):
    if features.dim() == 2:
        return (group(features, idx) * weight[..., None]).sum(1)
    return (group(features, idx) * weight[:, None]).sum(3)


def scatter(features, index, size, reduce):
    def reduced(rows):
        if not len(rows):
            return rows.sum(0)
        result = getattr(rows, reduce)(0)  # max and min give their gradient to the first extreme
        return result.values if reduce in ("max", "min") else result

    return torch.stack([reduced(features[index == row]) for row in range(size)])


class DenseGrid:
    """Runs torch's dense convolutions on a box around sparse sites, with room for the kernel all round."""

    def __init__(self, size, stride, padding, dilation):
        self.stride, self.padding, self.dilation = (
            torch.tensor(v).expand(3) for v in (stride, padding, dilation)
        )
        self.reach = self.dilation * (torch.tensor(size) - 1) + self.stride
        self.margin = self.reach + self.dilation + self.padding
        self.options = {"stride": self.stride.tolist(), "dilation": self.dilation.tolist()}

    @staticmethod
    def _fill(feats, coords, corner, far):
        cells = coords.long() - functional.pad(corner, (1, 0))
        grid = feats.new_zeros(int(coords[:, 0].max()) + 1, *(far - corner + 1).tolist(), feats.shape[1])
        return grid.index_put(tuple(cells.T), feats).movedim(4, 1)

    def conv(self, feats, coords, weight, groups=1):
        """The dense output, and the site of its first cell."""
        first = (coords[:, 1:].amin(0) - self.reach) // self.stride
        grid = self._fill(
            feats, coords, first * self.stride - self.padding, coords[:, 1:].amax(0) + self.reach
        )
        return functional.conv3d(grid, weight.permute(4, 3, 0, 1, 2), groups=groups, **self.options), first

    def conv_transpose(self, feats, coords, weight, groups=1):
        first = coords[:, 1:].amin(0) - self.margin
        grid = self._fill(feats, coords, first, coords[:, 1:].amax(0) + self.margin)
        dense_weight = torch.cat([part.permute(3, 4, 0, 1, 2) for part in weight.chunk(groups, dim=4)])
        out = functional.conv_transpose3d(grid, dense_weight, groups=groups, **self.options)
        return out, first * self.stride - self.padding

    @staticmethod
    def read(dense, first, coords):
        cells = coords.long() - functional.pad(first, (1, 0))
        assert (cells >= 0).all()
        return dense.movedim(1, 4)[tuple(cells.T)]

    @staticmethod
    def occupied(dense, first):
        return (dense[:, 0].nonzero() + functional.pad(first, (1, 0))).int()
