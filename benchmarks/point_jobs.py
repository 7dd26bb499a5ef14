"""Sampling, search, interpolation, grouping and voxelisation."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import points_kernels as pk

from . import plain_torch
from .harness import Job, Jobs, Peer, Run, agree_within_rounding, in_torch, with_backward
from .scenes import Scenes, subsets


def sample_with_torch_fps(torch_fps: ModuleType, clouds: Tensor, npoint: int) -> Tensor:
    """With the options that save it a sync and a pass."""
    everywhere = torch.ones_like(clouds[..., 0], dtype=torch.bool)
    options = {"random_start": False, "validate": False, "assume_finite": True}
    return torch_fps.farthest_point_sampling(clouds, everywhere, npoint, **options)


def _sampling(clouds: Tensor, npoint: int, heights: range) -> Job:
    def with_fpsample(height: int, fpsample: ModuleType) -> Run:
        def sample(cloud: np.ndarray) -> np.ndarray:
            return fpsample.bucket_fps_kdline_sampling(cloud, npoint, height, 0)

        return lambda: torch.from_numpy(np.stack(list(map(sample, clouds.numpy()))).astype(np.int64))

    def with_quickfps(height: int, quickfps: ModuleType) -> Run:
        return partial(quickfps.sample_idx, clouds, npoint, height, 0)

    def with_torch_fps(torch_fps: ModuleType) -> Run:
        return partial(sample_with_torch_fps, torch_fps, clouds, npoint)

    def largest_gap(picks: Tensor) -> Tensor:
        return (
            pk.knn(clouds.gather(1, picks[..., None].expand(-1, -1, 3)), clouds, 1).dist2.amax((1, 2)).sqrt()
        )

    def agree(ours: Tensor, theirs: Tensor) -> None:  # peers start elsewhere, so compare what is covered
        torch.testing.assert_close(largest_gap(ours).mean(), largest_gap(theirs).mean(), rtol=0.05, atol=0)

    peers = {
        "plain torch": in_torch(partial(plain_torch.furthest_point_sample, clouds, npoint), only_on="cuda"),
        "torch-fps": Peer("torch_fps", with_torch_fps, only_on="cuda"),
    }
    for height in heights:
        peers[f"torch-quickfps h={height}"] = Peer("torch_quickfps", partial(with_quickfps, height))
        peers[f"fpsample h={height}"] = Peer("fpsample", partial(with_fpsample, height), only_on="cpu")
    return Job(lambda: pk.furthest_point_sample(clouds, npoint), peers, agree)


def _search_peers(x: Tensor, y: Tensor, k: int, radius: float = math.inf) -> dict[str, Peer]:
    """Each gives `[M, k]` squared distances per cloud, tree building included."""
    threads, bounded = torch.get_num_threads(), radius < math.inf

    def with_pykdtree(_: ModuleType) -> Run:
        tree_of, bound = import_module("pykdtree.kdtree").KDTree, radius if bounded else None

        def search(support: np.ndarray, centres: np.ndarray) -> np.ndarray:
            return tree_of(support).query(centres, k, distance_upper_bound=bound, sqr_dists=True)[0]

        return lambda: list(map(search, x.numpy(), y.numpy()))

    def with_napf(by_cloud: bool, napf: ModuleType) -> Run:
        def search(support: np.ndarray, centres: np.ndarray) -> np.ndarray:
            tree = napf.KDT(support, nthread=1 if by_cloud else threads)
            return tree.rknn_search(centres, radius**2, k)[1] if bounded else tree.knn_search(centres, k)[0]

        each: Any = ThreadPoolExecutor(threads).map if by_cloud else map
        return lambda: list(each(search, x.numpy(), y.numpy()))

    peers = {
        "plain torch": in_torch(partial(plain_torch.nearest_dist2, x, y, k), only_on="cuda"),
        "pykdtree": Peer("pykdtree", with_pykdtree, only_on="cpu"),
        # On several threads, napf 0.1.0's bounded search does all the work but misplaces its padding.
        "napf": Peer("napf", partial(with_napf, False), only_on="cpu", checked=not bounded),
    }
    if len(x) > 1:
        peers["napf, a thread per cloud"] = Peer("napf", partial(with_napf, True), only_on="cpu")
    return peers


def _stacked(dist2: Tensor | list[np.ndarray]) -> Tensor:
    return dist2 if isinstance(dist2, Tensor) else torch.from_numpy(np.stack(dist2))


def _search(ours: Run, x: Tensor, y: Tensor, k: int, radius: float = math.inf) -> Job:
    def agree(expected: Tensor, theirs: Tensor | list[np.ndarray]) -> None:
        if radius == math.inf:
            return torch.testing.assert_close(expected, _stacked(theirs))
        # The peers keep the nearest in each ball, so only the counts must match, bar rounding.
        ours_found, theirs_found = (
            ((d >= 0) & (d <= radius**2)).sum(-1) for d in (expected, _stacked(theirs))
        )
        assert (ours_found != theirs_found).float().mean() < 1e-3

    return Job(ours, _search_peers(x, y, k, radius), agree)


def _chamfer(a: Tensor, b: Tensor) -> Job:
    def both_ways(name: str, module: ModuleType) -> Run:
        runs = there[name].prepare(module), back[name].prepare(module)
        return lambda: _stacked(runs[0]()).mean() + _stacked(runs[1]()).mean()

    there, back = _search_peers(a, b, 1), _search_peers(b, a, 1)
    peers = {name: replace(peer, prepare=partial(both_ways, name)) for name, peer in there.items()}
    return Job(lambda: pk.chamfer_dist(a, b), peers, torch.testing.assert_close)


def _interpolation(fine: Tensor, coarse: Tensor) -> Job:
    clouds, known, _ = coarse.shape
    features = torch.randn(clouds, 128, known, device=fine.device, requires_grad=True)
    idx = pk.three_nn(fine, coarse).idx
    weight = torch.rand(idx.shape, device=fine.device)
    rows = (idx + known * torch.arange(clouds, device=fine.device)[:, None, None]).flatten(0, 1)

    def bag() -> Tensor:
        table = features.transpose(1, 2).flatten(0, 1)
        out = embedding_bag(rows, table, mode="sum", per_sample_weights=weight.flatten(0, 1))
        return out.unflatten(0, (clouds, -1)).transpose(1, 2).contiguous()

    ours = with_backward(lambda: pk.three_interpolate(features, idx, weight), features)
    theirs = Peer("torch", lambda _: with_backward(bag, features))
    return Job(ours, {"embedding_bag": theirs}, agree_within_rounding)


def _grouping(fine: Tensor, coarse: Tensor) -> Job:
    features = torch.randn(len(fine), 128, fine.shape[1], device=fine.device, requires_grad=True)
    idx = pk.knn(fine, coarse, 32).idx

    ours = with_backward(lambda: pk.grouping_operation(features, idx), features)
    theirs = Peer(
        "torch", lambda _: with_backward(partial(plain_torch.grouping_operation, features, idx), features)
    )
    return Job(ours, {"torch.gather": theirs}, agree_within_rounding)


def _voxelisation(xyz: Tensor, size: float) -> Job:
    def unique() -> Tensor:
        cells = (xyz / size).floor().long() + 2**20
        return torch.unique(cells[:, 0] << 42 | cells[:, 1] << 21 | cells[:, 2], return_inverse=True)[0]

    def agree(ours: pk.Voxels, keys: Tensor) -> None:  # the peer divides in float32
        assert abs(len(ours.coords) - len(keys)) < 2e-3 * len(keys)

    return Job(lambda: pk.voxelize(xyz, size), {"torch.unique": in_torch(unique)}, agree)


def _balls(x: Tensor, y: Tensor, radius: float, sort: bool = False) -> Job:
    return _search(lambda: pk.ball_query(radius, 32, x, y, sort=sort).dist2, x, y, 32, radius)


def _nearest(x: Tensor, k: int) -> Job:
    return _search(lambda: pk.knn(x, x, k).dist2, x, x, k)


def _nearest_with_intensity(sweep: Tensor) -> Job:
    """Like a return's strength, the fourth axis is smooth over surfaces, noisy, and between 0 and 1."""
    noise = torch.rand(sweep.shape[:-1]).to(sweep.device)
    intensity = 0.35 * (1 + (sweep / 3).sum(-1).sin()) + 0.3 * noise
    return _nearest(torch.cat([sweep, intensity[..., None]], -1), 16)


def _nearest_features(scenes: Scenes) -> Job:
    """As in DGCNN."""
    x, k = torch.randn(scenes.count(8192, least=64), 128).to(scenes.device), 20

    def with_faiss(faiss: ModuleType) -> Run:
        faiss.omp_set_num_threads(torch.get_num_threads())
        return lambda: torch.from_numpy(faiss.knn(x.numpy(), x.numpy(), k)[0])

    peers = {
        "plain torch": in_torch(lambda: torch.cdist(x, x).topk(k, largest=False).values.square()),
        "faiss": Peer("faiss", with_faiss, only_on="cpu"),
    }
    agree = partial(torch.testing.assert_close, rtol=0, atol=1e-2)  # the peers' distances are not exact
    return Job(lambda: pk.knn(x, x, k).dist2, peers, agree)


def _three_nearest(fine: Tensor, coarse: Tensor) -> Job:
    return _search(lambda: pk.three_nn(fine, coarse).dist.square(), coarse, fine, 3)


def jobs(scenes: Scenes) -> Jobs:
    count = scenes.count
    small, sweep = subsets(scenes.object, count(16), 1024), scenes.sweep[None]
    yield "FPS 16x1024 to 512", partial(_sampling, small, 512, range(3, 6))
    yield "FPS sweep to 4096", partial(_sampling, sweep, count(4096), range(6, 9))
    yield "FPS 1M to 16384", lambda: _sampling(scenes.million[None], count(16384), range(8, 11))

    centres = small[:, :512].contiguous()
    yield "Ball query 16x1024, 512 centres, r 0.2, 32 slots", partial(_balls, small, centres, 0.2)
    yield "Ball query, sweep on itself, r 0.3, 32 slots", partial(_balls, sweep, sweep, 0.3)
    yield "Ball query, the same, nearest first", partial(_balls, sweep, sweep, 0.3, sort=True)
    yield "kNN, sweep on itself, k 16", partial(_nearest, sweep, 16)
    yield "kNN, the same, with a fourth axis", partial(_nearest_with_intensity, sweep)
    yield "kNN, 8192 points of 128 dimensions, k 20", partial(_nearest_features, scenes)

    fine = subsets(scenes.room, count(8), count(4096, least=256))
    coarse = fine[:, : count(1024, least=64)].contiguous()
    shapes = subsets(scenes.object, count(8), 2048), subsets(scenes.object, count(8), 2048, seed=1)
    yield "three_nn 8x(4096 from 1024)", partial(_three_nearest, fine, coarse)
    yield "Chamfer 8x2048x2048", partial(_chamfer, *shapes)
    yield "Interpolate 8x128, 1024 to 4096, with backward", partial(_interpolation, fine, coarse)
    yield "Group 8x128, 4096 to 1024x32, with backward", partial(_grouping, fine, coarse)
    yield "Voxelise sweep at 5 cm", partial(_voxelisation, scenes.sweep, 0.05)
