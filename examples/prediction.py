"""Predicts the class of every point of a scan, one tile at a time.

Nothing that a network sees depends on the tile: heights count from the whole scan's median, fields have the
checkpoint's scaling, and all tiles share one lattice of cells, which starts at that median.
"""

import math
from collections.abc import Sequence

import torch
from checkpoints import Settings
from networks import PointNetwork, VoxelNetwork
from patches import covering_patches
from scans import UNLABELLED, centre_and_corner, network_input, thinned
from torch import Tensor
from tqdm import tqdm

import points_kernels as pk

# The most points in a U-Net's tile, with its margin. Where they are far apart they cost more memory each,
# since they share no voxels on any level, but then even a tile with few is wide beside its margin.
NARROW_TILE_POINTS, WIDE_TILE_POINTS = 600_000, 150_000
WIDE = 8  # margins
TILE_PATCHES = 32  # the most patches' worth of points in a tile of PointNet++
PATCHES_AT_ONCE = 4
SAMPLE = 50_000  # points from which a scan's density is judged


def largest_size(xyz: Tensor, corner: Tensor, least: float, margin: float, points: int) -> float:
    """The largest size, from `least` up, at which the fullest tile and its margin hold about `points`."""
    step = len(xyz) // SAMPLE + 1
    plan = (xyz[::step] - corner) * torch.tensor([1, 1, 0])
    plan = plan[plan.isfinite().all(1)]
    size = max(least, 2 * float(plan.max())) if len(plan) else least  # the sample may lack the farthest
    while size > least:
        fullest = step * pk.voxelize(plan, size).counts.max()
        if fullest * (1 + 2 * margin / size) ** 2 <= points:
            break
        size = max(least, 0.8 * size)
    return size


def unet_tiles(
    model: VoxelNetwork, xyz: Tensor, centre: Tensor, corner: Tensor, size: float | None
) -> Sequence[pk.Tile]:
    """Tiles of whole coarsest voxels, with a margin of all that the U-Net can see, give it the same sums."""
    stride, margin = model.stride, model.reach
    if size is None:
        narrow = min(WIDE * margin, largest_size(xyz, corner, 2 * margin, margin, NARROW_TILE_POINTS))
        size = largest_size(xyz, corner, narrow, margin, WIDE_TILE_POINTS)
    elif size < stride:
        raise ValueError(f"the tile size must be at least {stride:g}, the coarsest voxel's; got {size:g}")
    origin = centre + ((corner - centre) / stride).floor() * stride
    return pk.tiles(xyz, math.ceil(size / stride) * stride, margin, origin=origin)


def pointnet_tiles(settings: Settings, xyz: Tensor, corner: Tensor) -> Sequence[pk.Tile]:
    """Tiles of some patches each, with a margin of about a patch's radius. They depend on the scan alone."""
    points = TILE_PATCHES * settings.points
    size = largest_size(xyz, corner, settings.spacing * math.sqrt(points), 0, points)
    return pk.tiles(xyz, size, size / math.sqrt(math.pi * TILE_PATCHES), origin=corner)


def votes(model: PointNetwork, xyz: Tensor, features: Tensor, wanted: Tensor, settings: Settings) -> Tensor:
    """PointNet++ samples a fixed number of centres, so it takes overlapping patches, and they vote."""
    total = xyz.new_zeros(len(xyz), len(settings.classes))
    cover = covering_patches(xyz, wanted, settings.points)
    for first in range(0, len(cover), PATCHES_AT_ONCE):
        patches = torch.stack(cover[first : first + PATCHES_AT_ONCE])
        rows = patches.flatten()
        batch = torch.arange(len(patches), device=xyz.device).repeat_interleave(patches.shape[1])
        total += pk.scatter(model(xyz[rows], features[rows], batch).float().softmax(1), rows, len(xyz), "sum")
    return total


@torch.inference_mode()
def predict(
    model: VoxelNetwork | PointNetwork,
    settings: Settings,
    xyz: Tensor,
    columns: Sequence[Tensor],
    title: str | None = None,
    tile_size: float | None = None,
    share: slice = slice(None),
) -> Tensor:
    """int32 `[N]` indices into the classes. A point that is in no tile of `share` is UNLABELLED.

    With a `title`, it shows a progress bar.
    """
    device = next(model.parameters()).device
    centre, corner = centre_and_corner(xyz)
    if isinstance(model, VoxelNetwork):
        tiles = unet_tiles(model, xyz, centre.double(), corner.double(), tile_size)
    else:
        tiles = pointnet_tiles(settings, xyz, corner.double())

    labels = torch.full((len(xyz),), UNLABELLED, dtype=torch.int32)
    for rows, inside in tqdm(tiles[share], title, unit="tile", disable=title is None):
        kept, cell_of = thinned(xyz, rows, centre, settings.spacing)
        points, features = (x.to(device) for x in network_input(xyz, columns, kept, centre, settings.scaling))
        own = inside.nonzero()[:, 0]
        rows, cell_of = rows.index_select(0, own), cell_of.index_select(0, own)
        if isinstance(model, VoxelNetwork):
            scores = model(points, features)
        else:
            wanted = torch.zeros(len(kept), dtype=torch.bool).index_fill_(0, cell_of, True)
            scores = votes(model, points, features, wanted.to(device), settings)
        labels[rows] = scores.max(1).indices.int().cpu().index_select(0, cell_of)
    return labels
