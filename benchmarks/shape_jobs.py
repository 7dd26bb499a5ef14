"""The earth mover's distance, and KPConv's preparation of a scan."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

import points_kernels as pk
from points_kernels.compat import kpconv

from .harness import Job, Jobs, Peer, Run, best_times, peak_bytes
from .scenes import BATCH, Scenes, subsets

POINTS = 2048
CELL = 0.03  # metres, as in KPConv's own settings for rooms
BALL = 2.5 * CELL


def _pairs(scenes: Scenes, points: int) -> tuple[Tensor, Tensor]:
    first, second = (
        subsets(scenes.object, scenes.count(BATCH), scenes.count(points), seed) for seed in (0, 1)
    )
    return first, second


def _mean_distances(a: Tensor, b: Tensor) -> Run:
    return lambda: pk.earth_movers_distance(a, b).dist.mean(1)


def _by_scipy(scipy: ModuleType, costs: np.ndarray) -> float:
    return costs[scipy.optimize.linear_sum_assignment(costs)].mean()


def _by_pot(ot: ModuleType, costs: np.ndarray) -> float:
    return ot.emd2([], [], costs, numItermax=10**8)


def _earth_movers_distance(scenes: Scenes) -> Job:
    a, b = _pairs(scenes, POINTS)

    def exact(package: str, solve: Callable[[ModuleType, np.ndarray], float]) -> Peer:
        """Both release the GIL, so they get as many threads as we do."""

        def prepare(module: ModuleType) -> Run:
            pool, cdist = (
                ThreadPoolExecutor(torch.get_num_threads()),
                import_module("scipy.spatial.distance").cdist,
            )
            return lambda: [*pool.map(lambda x, y: solve(module, cdist(x, y)), a.numpy(), b.numpy())]

        return Peer(package, prepare, only_on="cpu")

    def agree(ours: Tensor, theirs: list[float]) -> None:  # the object's diameter is at most 2
        excess = ours - torch.tensor(theirs)
        assert excess.min() > -1e-6 and excess.max() <= 2e-3, f"ours are {excess.tolist()} above the optimum"

    return Job(
        _mean_distances(a, b), {"scipy": exact("scipy", _by_scipy), "POT": exact("ot", _by_pot)}, agree
    )


def _kpconv(scenes: Scenes) -> Job:
    """The peer runs if a compiled checkout of KPConv-PyTorch is on the path."""
    room = scenes.room.contiguous().numpy()

    def prepare(subsampling: ModuleType, neighbors: ModuleType) -> Run:
        def run() -> np.ndarray:
            points = subsampling.subsample(room, sampleDl=CELL)
            return neighbors.batch_query(points, points, [len(points)], [len(points)], radius=BALL)

        return run

    def original(_: ModuleType) -> Run:
        names = "cpp_subsampling.grid_subsampling", "cpp_neighbors.radius_neighbors"
        return prepare(*(import_module(f"cpp_wrappers.{name}") for name in names))

    def agree(*tables: Any) -> None:  # their rows are in different orders
        ours, theirs = (np.sort((table < len(table)).sum(1)) for table in tables)
        np.testing.assert_array_equal(ours, theirs)

    return Job(prepare(kpconv, kpconv), {"KPConv's C++": Peer("cpp_wrappers", original)}, agree)


def jobs(scenes: Scenes) -> Jobs:
    yield f"Earth mover's distance {BATCH}x{POINTS}", partial(_earth_movers_distance, scenes)
    if scenes.rows_for == "cpu":
        yield "KPConv subsampling and search, room at 3 cm", partial(_kpconv, scenes)


def ratios(scenes: Scenes, rounds: int) -> Iterator[tuple[str, Callable[[], float]]]:
    def memory() -> float:
        small, large = (_mean_distances(*_pairs(scenes, points)) for points in (POINTS, 8 * POINTS))
        small()  # which loads its code
        return peak_bytes(large, scenes.device) / peak_bytes(small, scenes.device)

    def worst_time() -> float:
        a, b = _pairs(scenes, POINTS)
        real = torch.arange(POINTS, device=a.device)[:, None] < POINTS // 4
        pairs = {
            "ordinary": (a, b),
            "one place": (torch.zeros_like(a), b),
            "three quarters padding": (a * real, b * real),
            "lattices": ((a * 8).round(), (b * 8).round() + 0.5),
            "far apart": (a, b + 5),
        }
        times = best_times({name: _mean_distances(*pair) for name, pair in pairs.items()}, rounds, a.device)
        return max(times.values()) / times["ordinary"]

    yield f"Earth mover's distance memory: {8 * POINTS} / {POINTS} points", memory
    yield "Earth mover's distance time: worst awkward pair / object", worst_time
