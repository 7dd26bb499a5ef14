"""Sampling, search, interpolation, grouping and voxelisation."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import points_kernels as pk

from .harness import Job, optional
from .scenes import Scenes, subsets

quickfps, fpsample = optional("torch_quickfps"), optional("fpsample")
pykdtree, napf = optional("pykdtree.kdtree"), optional("napf")


def _sampling(name: str, clouds: Tensor, npoint: int, heights: range) -> Job:
    def kdline(height: int) -> Tensor:
        assert fpsample
        picks = [fpsample.bucket_fps_kdline_sampling(cloud, npoint, height, 0) for cloud in clouds.numpy()]
        return torch.from_numpy(np.stack(picks).astype(np.int64))

    def largest_gap(picks: Tensor) -> Tensor:
        return (
            pk.knn(clouds.gather(1, picks[..., None].expand(-1, -1, 3)), clouds, 1).dist2.amax((1, 2)).sqrt()
        )

    def agree(ours: Tensor, theirs: Tensor) -> None:  # peers start elsewhere, so compare what is covered
        torch.testing.assert_close(largest_gap(ours).mean(), largest_gap(theirs).mean(), rtol=0.05, atol=0)

    peers: dict[str, Callable[[], Any]] = {}
    for height in heights:
        if quickfps:
            peers[f"torch-quickfps h={height}"] = partial(quickfps.sample_idx, clouds, npoint, height, 0)
        if fpsample:
            peers[f"fpsample h={height}"] = partial(kdline, height)
    return Job(name, lambda: pk.furthest_point_sample(clouds, npoint), peers, agree)


def _search(
    name: str, ours: Callable[[], Tensor], x: Tensor, y: Tensor, k: int, radius: float = math.inf
) -> Job:
    """Every contender gives `[M, k]` squared distances per cloud, tree building included."""
    threads, bounded = torch.get_num_threads(), radius < math.inf
    pool = ThreadPoolExecutor(threads)

    def with_pykdtree(support: np.ndarray, centres: np.ndarray) -> np.ndarray:
        assert pykdtree
        bound = radius if bounded else None
        return pykdtree.KDTree(support).query(centres, k, distance_upper_bound=bound, sqr_dists=True)[0]

    def with_napf(support: np.ndarray, centres: np.ndarray, threads: int = threads) -> np.ndarray:
        assert napf
        tree = napf.KDT(support, nthread=threads)
        return tree.rknn_search(centres, radius**2, k)[1] if bounded else tree.knn_search(centres, k)[0]

    def agree(expected: Tensor, theirs: list[np.ndarray]) -> None:
        dist2 = torch.from_numpy(np.stack(theirs))
        if bounded:  # the trees keep the nearest in each ball, so only the counts must match, bar rounding
            ours_found, theirs_found = (((d >= 0) & (d <= radius**2)).sum(-1) for d in (expected, dist2))
            assert (ours_found != theirs_found).float().mean() < 1e-3
        else:
            torch.testing.assert_close(expected, dist2)

    peers: dict[str, Callable[[], Any]] = {}
    if pykdtree:
        peers["pykdtree"] = lambda: list(map(with_pykdtree, x.numpy(), y.numpy()))
    if napf:
        peers["napf"] = lambda: list(map(with_napf, x.numpy(), y.numpy()))
    if napf and len(x) > 1:
        peers["napf, a thread per cloud"] = lambda: list(
            pool.map(partial(with_napf, threads=1), x.numpy(), y.numpy())
        )
    # On several threads, napf 0.1.0's bounded search does all the work but misplaces its padding.
    return Job(name, ours, peers, agree, unchecked=("napf",) if bounded else ())


def with_backward(forward: Callable[[], Tensor], *inputs: Tensor) -> Callable[[], tuple[Tensor, ...]]:
    """Runs `forward`, then backward from a fixed gradient, laid out as the result is."""
    with torch.no_grad():
        like = forward()
        grad = torch.empty_like(like).copy_(
            torch.randn(like.shape, generator=torch.Generator().manual_seed(0))
        )

    def run() -> tuple[Tensor, ...]:
        out = forward()
        return out, *torch.autograd.grad(out, inputs, grad)

    return run


def agree_within_rounding(ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...]) -> None:
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine - other).abs().max() <= 1e-4 * other.abs().max()


def _interpolation(fine: Tensor, coarse: Tensor) -> Job:
    clouds, known, _ = coarse.shape
    features = torch.randn(clouds, 128, known, requires_grad=True)
    idx = pk.three_nn(fine, coarse).idx
    weight = torch.rand(idx.shape)
    rows = (idx + known * torch.arange(clouds)[:, None, None]).flatten(0, 1)

    def bag() -> Tensor:
        table = features.transpose(1, 2).flatten(0, 1)
        out = embedding_bag(rows, table, mode="sum", per_sample_weights=weight.flatten(0, 1))
        return out.unflatten(0, (clouds, -1)).transpose(1, 2).contiguous()

    ours = with_backward(lambda: pk.three_interpolate(features, idx, weight), features)
    name = "Interpolate 8x128, 1024 to 4096, with backward"
    return Job(name, ours, {"embedding_bag": with_backward(bag, features)}, agree_within_rounding)


def _grouping(fine: Tensor, coarse: Tensor) -> Job:
    features = torch.randn(len(fine), 128, fine.shape[1], requires_grad=True)
    idx = pk.knn(fine, coarse, 32).idx

    def gather() -> Tensor:
        return features.gather(2, idx.flatten(1)[:, None].expand(-1, 128, -1)).unflatten(2, idx.shape[1:])

    ours = with_backward(lambda: pk.grouping_operation(features, idx), features)
    name = "Group 8x128, 4096 to 1024x32, with backward"
    return Job(name, ours, {"torch.gather": with_backward(gather, features)}, agree_within_rounding)


def _voxelisation(xyz: Tensor, size: float) -> Job:
    def unique() -> Tensor:
        cells = (xyz / size).floor().long() + 2**20
        return torch.unique(cells[:, 0] << 42 | cells[:, 1] << 21 | cells[:, 2], return_inverse=True)[0]

    def agree(ours: pk.Voxels, keys: Tensor) -> None:  # the peer divides in float32
        assert abs(len(ours.coords) - len(keys)) < 2e-3 * len(keys)

    return Job("Voxelise sweep at 5 cm", lambda: pk.voxelize(xyz, size), {"torch.unique": unique}, agree)


def jobs(scenes: Scenes) -> Iterator[Job]:
    small, sweep = subsets(scenes.object, 16, 1024), scenes.sweep[None]
    yield _sampling("FPS 16x1024 to 512", small, 512, range(3, 6))
    yield _sampling("FPS sweep to 4096", sweep, 4096, range(6, 9))
    yield _sampling("FPS 1M to 16384", scenes.million[None], 16384, range(8, 11))

    centres = small[:, :512].contiguous()
    name = "Ball query 16x1024, 512 centres, r 0.2, 32 slots"
    yield _search(name, lambda: pk.ball_query(0.2, 32, small, centres).dist2, small, centres, 32, 0.2)
    name = "Ball query, sweep on itself, r 0.3, 32 slots"
    yield _search(name, lambda: pk.ball_query(0.3, 32, sweep, sweep).dist2, sweep, sweep, 32, 0.3)
    name = "The same, sorted"
    yield _search(name, lambda: pk.ball_query(0.3, 32, sweep, sweep, sort=True).dist2, sweep, sweep, 32, 0.3)
    yield _search("kNN, sweep on itself, k 16", lambda: pk.knn(sweep, sweep, 16).dist2, sweep, sweep, 16)

    fine = subsets(scenes.room, 8, 4096)
    coarse = fine[:, :1024].contiguous()
    yield _search(
        "three_nn 8x(4096 from 1024)", lambda: pk.three_nn(fine, coarse).dist.square(), coarse, fine, 3
    )
    yield _interpolation(fine, coarse)
    yield _grouping(fine, coarse)
    yield _voxelisation(scenes.sweep, 0.05)
