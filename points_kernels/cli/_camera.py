"""Chooses where to look at a scan from."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._cloud import Cloud

WIDTH, HEIGHT = 880, 500  # of one panel, in pixels
BULK_DISTANCE = 2.6  # in median distances from the middle
DEPTH_CAMERA_RANGE = 12  # metres
OBJECT_RANGE = 1.5  # metres, or a model scaled to the unit ball


class Camera(NamedTuple):
    """An orthographic view."""

    axes: Tensor
    """`[3, 3]`: the picture's right and down, then the line of sight."""
    target: Tensor
    """`[3]`: the point in the middle of the picture."""
    zoom: float
    """Pixels per unit of length."""
    up: Tensor
    """`[3]`: the direction in which the scan's height grows."""

    def project(self, xyz: Tensor) -> Tensor:
        """Column, row and depth, all in pixels."""
        return (xyz - self.target) @ self.axes.T * self.zoom + torch.tensor([WIDTH / 2, HEIGHT / 2, 0])


def bulk(xyz: Tensor) -> Tensor:
    """A centred cloud without its thin outskirts, which would shrink everything else to a speck."""
    distance = xyz.norm(dim=1)
    return xyz[distance <= BULK_DISTANCE * distance.median()]


def frame(cloud: Cloud) -> Camera:
    points = bulk(cloud.xyz)
    up, front, turn, tilt = _stance(cloud)
    side = torch.linalg.cross(up, front)
    level = math.cos(turn) * front + math.sin(turn) * side
    sight = -(math.cos(tilt) * level + math.sin(tilt) * up)
    right = torch.linalg.cross(up, level)
    axes = torch.stack([right, torch.linalg.cross(sight, right), sight])
    low, high = (points @ axes.T).quantile(torch.tensor([0.002, 0.998]), dim=0)
    width, height, _ = (high - low).tolist()
    return Camera(axes, (low + high) / 2 @ axes, 0.92 / max(width / WIDTH, height / HEIGHT), up)


def _stance(cloud: Cloud) -> tuple[Tensor, Tensor, float, float]:
    """Up, the way the scan faces, and how far to turn and tilt from there.

    Files do not say which way is up, so this goes by the custom of each kind of scanner.
    """
    x, y, z = torch.eye(3)
    original = cloud.xyz + cloud.origin
    reach = original.norm(dim=1).quantile(0.99)
    if reach < DEPTH_CAMERA_RANGE and original[:, 2].quantile(0.001) > reach / 20:  # all ahead of a lens
        return -y, -z, math.radians(15), math.radians(10)
    if reach < OBJECT_RANGE:
        return y, z, math.radians(15), math.radians(12)
    across = torch.linalg.eigh(bulk(cloud.xyz)[:, :2].T.cov()).eigenvectors[:, 0]
    across = -across if across[1] > 0 else across  # from the south, as on a map
    return z, across[0] * x + across[1] * y, math.radians(-28), math.radians(34)
