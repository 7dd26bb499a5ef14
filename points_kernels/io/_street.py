"""A street as a spinning 64-beam LiDAR sees it: every point is a ray cast against simple solids."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CLASSES = ("road", "pavement", "building", "car", "pole", "trunk", "foliage")
ROAD, PAVEMENT, BUILDING, CAR, POLE, TRUNK, FOLIAGE = range(len(CLASSES))
REFLECTANCE = np.array([0.2, 0.35, 0.45, 0.6, 0.7, 0.3, 0.4])

# Lengths are metres. The street runs along x, and heights count from the road.
SENSOR = np.array([0, 0, 1.73])
ELEVATIONS = np.radians(np.linspace(4.2, -24, 64))  # no beam is level
AZIMUTHS = np.linspace(-np.pi, np.pi, 1920, endpoint=False) + 1e-4  # no ray runs parallel to a wall
MAX_RANGE = 80
RANGE_NOISE = 0.015
LOST_RETURNS = 0.01
LEAF_DEPTH = 0.7  # how far a ray gets into foliage, on average

Triple = tuple[float, float, float]
Interval = tuple[np.ndarray, np.ndarray]


class Street(NamedTuple):
    """A sweep from `street_scene`. Its points come ring after ring, from the highest beam down."""

    xyz: Tensor
    """The points, float32 `[N,3]`, in metres from the sensor, with z up."""
    intensity: Tensor
    """The strength of each return, float32 `[N]`, from 0 to 1."""
    labels: Tensor
    """What each point lies on, int64 `[N]`, as an index into `classes`."""

    @property
    def classes(self) -> tuple[str, ...]:
        """The name of each label, such as `"road"` or `"car"`."""
        return CLASSES


class Solid(NamedTuple):
    """A unit shape, stretched and moved. `shape` gives the ranges at which rays enter and leave it."""

    label: int
    shape: Callable[[np.ndarray, np.ndarray], Interval]
    centre: Triple
    half_size: Triple


def _box(start: np.ndarray, rays: np.ndarray) -> Interval:
    middle, half = -start / rays, 1 / np.abs(rays)
    return (middle - half).max(-1), (middle + half).min(-1)


def _ball(start: np.ndarray, rays: np.ndarray) -> Interval:
    speed2 = (rays * rays).sum(-1)
    middle = -(rays * start).sum(-1) / speed2
    half = np.sqrt(np.maximum(middle**2 - (start @ start - 1) / speed2, 0))
    return middle - half, middle + half


def _column(start: np.ndarray, rays: np.ndarray) -> Interval:
    disc, slab = _ball(start[:2], rays[..., :2]), _box(start[2:], rays[..., 2:])
    return np.maximum(disc[0], slab[0]), np.minimum(disc[1], slab[1])


def _car(x: float, y: float, rng: np.random.Generator) -> Iterator[Solid]:
    half_length, roof = rng.uniform(1.9, 2.3), rng.uniform(0.22, 0.36)
    yield Solid(CAR, _box, (x, y, 0.6), (half_length, 0.88, 0.32))
    yield Solid(CAR, _box, (x + np.sign(y) * 0.3, y, 0.92 + roof), (0.55 * half_length, 0.76, roof))
    for along in (-0.62 * half_length, 0.62 * half_length):
        for across in (-0.82, 0.82):
            yield Solid(CAR, _ball, (x + along, y + across, 0.33), (0.35, 0.16, 0.35))


def _tree(x: float, y: float, rng: np.random.Generator) -> Iterator[Solid]:
    crown = rng.uniform(1.2, 1.8)
    yield Solid(TRUNK, _column, (x, y, 1.2), (0.18, 0.18, 1.2))
    yield Solid(FOLIAGE, _ball, (x, y, 1.7 + crown), (crown, crown, crown))


def _spaced(rng: np.random.Generator, least: float, most: float) -> np.ndarray:
    """Places along the whole street, with random gaps."""
    places = rng.uniform(least, most, int(2 * MAX_RANGE / least)).cumsum() - MAX_RANGE
    return places[places < MAX_RANGE]


def _roadside(side: int, rng: np.random.Generator) -> Iterator[Solid]:
    yield Solid(PAVEMENT, _box, (0, side * 46.5, 0), (MAX_RANGE, 40, 0.14))
    for x in _spaced(rng, 13, 18):
        height = rng.uniform(3, 7)
        yield Solid(BUILDING, _box, (x, side * rng.uniform(18, 22), height), (rng.uniform(5, 7), 5, height))
        yield Solid(FOLIAGE, _box, (x, side * 12.2, 0.5), (rng.uniform(1.5, 3.5), 0.45, 0.5))
    for x in _spaced(rng, 5.5, 13):
        yield from _car(x, side * rng.uniform(5.2, 5.5), rng)
    for x in _spaced(rng, 8, 15):
        yield from _tree(x, side * rng.uniform(9, 10), rng)
    for x in _spaced(rng, 14, 18):
        yield Solid(POLE, _column, (x, side * 7, 3), (0.09, 0.09, 3))


def _solids(rng: np.random.Generator) -> Iterator[Solid]:
    for side in (-1, 1):
        yield from _roadside(side, rng)
        yield from _car(side * rng.uniform(9, 20), -side * 2.2, rng)


def _facing(solid: Solid) -> np.ndarray:
    """The azimuth steps that can reach a solid. Skipping the others saves most of the work."""
    (x, y, _), reach = solid.centre, np.hypot(*solid.half_size[:2])
    distance = np.hypot(x, y)
    least_cosine = np.sqrt(1 - (reach / distance) ** 2) if reach < distance else -1
    return np.flatnonzero(np.cos(AZIMUTHS - np.arctan2(y, x)) >= least_cosine)


def street_scene(seed: int = 0) -> Street:
    """Generate one LiDAR sweep of a street, to try things on without a data set.

    It has about 120,000 labelled points, with a real sweep's rings, shadows and falling density.

    Args:
        seed: Chooses the street's layout and the sensor's noise. The same seed gives the same sweep.

    Returns:
        A `Street` of CPU tensors: each point's position, intensity and label.
    """
    rng = np.random.default_rng(seed)
    azimuth, elevation = np.meshgrid(AZIMUTHS, ELEVATIONS)
    level = np.cos(elevation)
    rays = np.stack([level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)], axis=-1)
    ranges = np.where(elevation < 0, -SENSOR[2] / rays[..., 2], np.inf)
    labels = np.full(ranges.shape, ROAD, dtype=np.int64)
    for solid in _solids(rng):
        steps, scale = _facing(solid), np.array(solid.half_size)
        enter, leave = solid.shape((SENSOR - solid.centre) / scale, rays[:, steps] / scale)
        if solid.label == FOLIAGE:
            enter = enter + rng.exponential(LEAF_DEPTH, enter.shape)
        beam, step = np.nonzero((enter > 0) & (enter < np.minimum(leave, ranges[:, steps])))
        ranges[beam, steps[step]] = enter[beam, step]
        labels[beam, steps[step]] = solid.label

    returned = (ranges < MAX_RANGE) & (rng.random(ranges.shape) > LOST_RETURNS)
    rays, ranges, labels = rays[returned], ranges[returned], labels[returned]
    xyz = rays * rng.normal(ranges, RANGE_NOISE)[:, None]
    intensity = rng.normal(REFLECTANCE[labels] * (1 - ranges / (2 * MAX_RANGE)), 0.04).clip(0, 1)
    return Street(
        torch.from_numpy(xyz).float(), torch.from_numpy(intensity).float(), torch.from_numpy(labels)
    )
