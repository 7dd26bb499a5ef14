"""Sampling, search, interpolation, grouping and voxelisation."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import points_kernels as pk

from . import plain_torch
from .harness import Job, Jobs, Run, agree_within_rounding, deferred, installed, with_backward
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

    peers: dict[str, Run] = {}
    if clouds.is_cuda:
        peers["plain torch"] = partial(plain_torch.furthest_point_sample, clouds, npoint)
    if clouds.is_cuda and installed("torch_fps"):
        peers["torch-fps"] = deferred("torch_fps", with_torch_fps)
    for height in heights:
        if installed("torch_quickfps"):
            peers[f"torch-quickfps h={height}"] = deferred("torch_quickfps", partial(with_quickfps, height))
        if clouds.is_cpu and installed("fpsample"):
            peers[f"fpsample h={height}"] = deferred("fpsample", partial(with_fpsample, height))
    return Job(lambda: pk.furthest_point_sample(clouds, npoint), peers, agree)


def _search_peers(x: Tensor, y: Tensor, k: int, radius: float = math.inf) -> dict[str, Run]:
    """Each gives `[M, k]` squared distances per cloud, tree building included."""
    if x.is_cuda:
        return {"plain torch": partial(plain_torch.nearest_dist2, x, y, k)}
    threads, bounded = torch.get_num_threads(), radius < math.inf
    pool = ThreadPoolExecutor(threads)

    def with_pykdtree(support: np.ndarray, centres: np.ndarray) -> np.ndarray:
        from pykdtree.kdtree import KDTree

        bound = radius if bounded else None
        return KDTree(support).query(centres, k, distance_upper_bound=bound, sqr_dists=True)[0]

    def with_napf(support: np.ndarray, centres: np.ndarray, threads: int = threads) -> np.ndarray:
        import napf

        tree = napf.KDT(support, nthread=threads)
        return tree.rknn_search(centres, radius**2, k)[1] if bounded else tree.knn_search(centres, k)[0]

    peers: dict[str, Run] = {}
    if installed("pykdtree"):
        peers["pykdtree"] = lambda: list(map(with_pykdtree, x.numpy(), y.numpy()))
    if installed("napf"):
        peers["napf"] = lambda: list(map(with_napf, x.numpy(), y.numpy()))
    if installed("napf") and len(x) > 1:
        peers["napf, a thread per cloud"] = lambda: list(
            pool.map(partial(with_napf, threads=1), x.numpy(), y.numpy())
        )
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

    # On several threads, napf 0.1.0's bounded search does all the work but misplaces its padding.
    return Job(ours, _search_peers(x, y, k, radius), agree, ("napf",) if radius < math.inf else ())


def _chamfer(a: Tensor, b: Tensor) -> Job:
    def both_ways(there: Run, back: Run) -> Tensor:
        return _stacked(there()).mean() + _stacked(back()).mean()

    there, back = _search_peers(a, b, 1), _search_peers(b, a, 1)
    peers: dict[str, Run] = {name: partial(both_ways, there[name], back[name]) for name in there}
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
    return Job(ours, {"embedding_bag": with_backward(bag, features)}, agree_within_rounding)


def _grouping(fine: Tensor, coarse: Tensor) -> Job:
    features = torch.randn(len(fine), 128, fine.shape[1], device=fine.device, requires_grad=True)
    idx = pk.knn(fine, coarse, 32).idx

    ours = with_backward(lambda: pk.grouping_operation(features, idx), features)
    theirs = with_backward(lambda: plain_torch.grouping_operation(features, idx), features)
    return Job(ours, {"torch.gather": theirs}, agree_within_rounding)


def _voxelisation(xyz: Tensor, size: float) -> Job:
    def unique() -> Tensor:
        cells = (xyz / size).floor().long() + 2**20
        return torch.unique(cells[:, 0] << 42 | cells[:, 1] << 21 | cells[:, 2], return_inverse=True)[0]

    def agree(ours: pk.Voxels, keys: Tensor) -> None:  # the peer divides in float32
        assert abs(len(ours.coords) - len(keys)) < 2e-3 * len(keys)

    return Job(lambda: pk.voxelize(xyz, size), {"torch.unique": unique}, agree)


def _balls(x: Tensor, y: Tensor, radius: float, sort: bool = False) -> Job:
    return _search(lambda: pk.ball_query(radius, 32, x, y, sort=sort).dist2, x, y, 32, radius)


def _nearest(x: Tensor, k: int) -> Job:
    return _search(lambda: pk.knn(x, x, k).dist2, x, x, k)


def _nearest_with_intensity(sweep: Tensor) -> Job:
    """Like a return's strength, the fourth axis is smooth over surfaces, noisy, and between 0 and 1."""
    noise = torch.rand(sweep.shape[:-1]).to(sweep.device)
    intensity = 0.35 * (1 + (sweep / 3).sum(-1).sin()) + 0.3 * noise
    return _nearest(torch.cat([sweep, intensity[..., None]], -1), 16)


def _nearest_features(device: torch.device) -> Job:
    """As in DGCNN."""
    x, k = torch.randn(8192, 128).to(device), 20

    def with_faiss(faiss: ModuleType) -> Run:
        faiss.omp_set_num_threads(torch.get_num_threads())
        return lambda: torch.from_numpy(faiss.knn(x.numpy(), x.numpy(), k)[0])

    peers: dict[str, Run] = {"plain torch": lambda: torch.cdist(x, x).topk(k, largest=False).values.square()}
    if x.is_cpu and installed("faiss"):
        peers["faiss"] = deferred("faiss", with_faiss)
    agree = partial(torch.testing.assert_close, rtol=0, atol=1e-2)  # the peers' distances are not exact
    return Job(lambda: pk.knn(x, x, k).dist2, peers, agree)


def _three_nearest(fine: Tensor, coarse: Tensor) -> Job:
    return _search(lambda: pk.three_nn(fine, coarse).dist.square(), coarse, fine, 3)


def jobs(scenes: Scenes) -> Jobs:
    small, sweep = subsets(scenes.object, 16, 1024), scenes.sweep[None]
    yield "FPS 16x1024 to 512", partial(_sampling, small, 512, range(3, 6))
    yield "FPS sweep to 4096", partial(_sampling, sweep, 4096, range(6, 9))
    yield "FPS 1M to 16384", lambda: _sampling(scenes.million[None], 16384, range(8, 11))

    centres = small[:, :512].contiguous()
    yield "Ball query 16x1024, 512 centres, r 0.2, 32 slots", partial(_balls, small, centres, 0.2)
    yield "Ball query, sweep on itself, r 0.3, 32 slots", partial(_balls, sweep, sweep, 0.3)
    yield "Ball query, the same, nearest first", partial(_balls, sweep, sweep, 0.3, sort=True)
    yield "kNN, sweep on itself, k 16", partial(_nearest, sweep, 16)
    yield "kNN, the same, with a fourth axis", partial(_nearest_with_intensity, sweep)
    yield "kNN, 8192 points of 128 dimensions, k 20", partial(_nearest_features, scenes.device)

    fine = subsets(scenes.room, 8, 4096)
    coarse = fine[:, :1024].contiguous()
    shapes = subsets(scenes.object, 8, 2048), subsets(scenes.object, 8, 2048, seed=1)
    yield "three_nn 8x(4096 from 1024)", partial(_three_nearest, fine, coarse)
    yield "Chamfer 8x2048x2048", partial(_chamfer, *shapes)
    yield "Interpolate 8x128, 1024 to 4096, with backward", partial(_interpolation, fine, coarse)
    yield "Group 8x128, 4096 to 1024x32, with backward", partial(_grouping, fine, coarse)
    yield "Voxelise sweep at 5 cm", partial(_voxelisation, scenes.sweep, 0.05)
