"""What the point libraries' conventions cost: each layer's call on the sweep, over the native one's.

The native side gets its own conventions ready made, and gives the same kind of result: a table, or edges.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

import points_kernels as pk
from points_kernels import compat

from .harness import Run, best_times, peak_bytes
from .scenes import Scenes

RADIUS, SLOTS, K, CHANNELS, PICKS, VOXEL = 0.3, 32, 16, 64, 4096, 0.2

Pair = tuple[Run, Run]  # the layer's call, and the native one


class _Sweep:
    """The sweep as one cloud, in every library's conventions. A quarter of its points are the centres."""

    def __init__(self, xyz: Tensor) -> None:
        self.xyz, self.centres = xyz, xyz[::4].contiguous()
        self.dense, self.dense_centres = xyz[None], self.centres[None]
        self.ends, self.centre_ends, self.pick_ends = (
            torch.tensor([count], device=xyz.device) for count in (len(xyz), len(self.centres), PICKS)
        )
        self.ptr, self.centre_ptr = (torch.cat([0 * ends, ends]) for ends in (self.ends, self.centre_ends))
        self.ids, self.centre_ids = (p.new_zeros(len(p), dtype=torch.int64) for p in (xyz, self.centres))
        self.features = torch.randn(len(xyz), CHANNELS, device=xyz.device)

    @cached_property
    def neighbours(self) -> Tensor:
        return self.knn().idx

    def sample(self) -> Tensor:
        return pk.furthest_point_sample(self.xyz, PICKS)

    def knn(self) -> pk.Neighbours:
        return pk.knn(self.xyz, self.centres, K, batch_x=self.ids, batch_y=self.centre_ids)

    def balls(self) -> pk.Neighbours:
        return pk.ball_query(RADIUS, SLOTS, self.xyz, self.centres, None, self.ids, self.centre_ids)

    def dense_balls(self) -> pk.Neighbours:
        return pk.ball_query(RADIUS, SLOTS, self.dense, self.dense_centres)


def _pointnet2_ops(s: _Sweep) -> dict[str, Pair]:
    utils = compat.pointnet2_ops.pointnet2_utils
    features, idx = s.features.T.contiguous()[None], s.neighbours[None]
    return {
        "sampling": (partial(utils.furthest_point_sample, s.dense, PICKS), s.sample),
        "ball query": (partial(utils.ball_query, RADIUS, SLOTS, s.dense, s.dense_centres), s.dense_balls),
        "three_nn": (
            partial(utils.three_nn, s.dense, s.dense_centres),
            partial(pk.three_nn, s.dense, s.dense_centres),
        ),
        "grouping": (
            partial(utils.grouping_operation, features, idx.int()),
            partial(pk.grouping_operation, features, idx),
        ),
    }


def _pointops(s: _Sweep) -> dict[str, Pair]:
    ops, clouds = compat.pointops, (s.xyz, s.ends, s.centres, s.centre_ends)
    return {
        "sampling": (partial(ops.farthest_point_sampling, s.xyz, s.ends, s.pick_ends), s.sample),
        "kNN": (partial(ops.knn_query, K, *clouds), s.knn),
        "ball query": (  # which ranks every point of a ball, so it stands on the search that finds them all
            partial(ops.ball_query, SLOTS, RADIUS, 0, *clouds),
            partial(pk.radius_search, s.xyz, s.centres, RADIUS, batch_x=s.ids, batch_y=s.centre_ids),
        ),
        "random ball query": (partial(ops.random_ball_query, SLOTS, RADIUS, 0, *clouds), s.balls),
        "grouping": (
            partial(ops.grouping, s.neighbours.int(), s.features, s.xyz),
            partial(pk.grouping_operation, s.features, s.neighbours),
        ),
    }


def _torch_scatter(s: _Sweep) -> dict[str, Pair]:
    ts = compat.torch_scatter
    _, index, counts = (s.xyz / VOXEL).floor().unique(dim=0, return_inverse=True, return_counts=True)
    size, in_order, indptr = len(counts), index.sort().values, torch.cat([0 * counts[:1], counts.cumsum(0)])
    native = partial(pk.scatter, s.features)
    return {
        "sum": (partial(ts.scatter_sum, s.features, index, 0), partial(native, index, size, "sum")),
        "mean": (partial(ts.scatter_mean, s.features, index, 0), partial(native, index, size, "mean")),
        "max": (partial(ts.scatter_max, s.features, index, 0), partial(native, index, size, "max")),
        "CSR mean": (
            partial(ts.segment_mean_csr, s.features, indptr),
            partial(native, in_order, size, "mean"),
        ),
    }


def _torch_cluster(s: _Sweep) -> dict[str, Pair]:
    ops, batches = compat.torch_cluster, (s.ids, s.centre_ids)
    return {
        "sampling": (partial(ops.fps, s.xyz, s.ids, PICKS / len(s.xyz), False), s.sample),
        "kNN": (partial(ops.knn, s.xyz, s.centres, K, *batches), lambda: s.knn().edges()),
        "ball query": (partial(ops.radius, s.xyz, s.centres, RADIUS, *batches), lambda: s.balls().edges()),
    }


def _pyg_lib(s: _Sweep) -> dict[str, Pair]:
    ops, ptrs = compat.pyg_lib.ops, (s.ptr, s.centre_ptr)
    return {
        "sampling": (partial(ops.fps, s.xyz, s.ptr, PICKS / len(s.xyz), False), s.sample),
        "kNN": (partial(ops.knn, s.xyz, s.centres, K, *ptrs), lambda: s.knn().edges()),
        "ball query": (partial(ops.radius, s.xyz, s.centres, RADIUS, *ptrs), lambda: s.balls().edges()),
    }


def _pytorch3d(s: _Sweep) -> dict[str, Pair]:
    ops, clouds = compat.pytorch3d, (s.dense_centres, s.dense, s.centre_ends, s.ends)
    return {
        "sampling": (partial(ops.sample_farthest_points, s.dense, s.ends, s.pick_ends, 0 * s.ends), s.sample),
        "kNN": (partial(ops.knn_points_idx, *clouds, 2, K, -1), partial(pk.knn, s.dense, s.dense_centres, K)),
        "ball query": (partial(ops.ball_query, *clouds, SLOTS, RADIUS), s.dense_balls),
    }


_SEARCHES = ("sampling", "kNN", "ball query")
_LAYERS = {
    "pointnet2_ops": (_pointnet2_ops, ("sampling", "ball query", "three_nn", "grouping")),
    "pointops": (_pointops, (*_SEARCHES, "random ball query", "grouping")),
    "torch_scatter": (_torch_scatter, ("sum", "mean", "max", "CSR mean")),
    "torch_cluster": (_torch_cluster, _SEARCHES),
    "pyg_lib": (_pyg_lib, _SEARCHES),
    "pytorch3d": (_pytorch3d, _SEARCHES),
}


def ratios(scenes: Scenes, rounds: int) -> Iterator[tuple[str, Callable[[], float]]]:
    def time_ratio(pairs: Callable[[_Sweep], dict[str, Pair]], call: str) -> float:
        layer, native = pairs(_Sweep(scenes.sweep))[call]
        best = best_times({"layer": layer, "native": native}, rounds, scenes.device)
        return best["layer"] / best["native"]

    def memory_ratio(pairs: Callable[[_Sweep], dict[str, Pair]]) -> float:
        """Twice the points and twice the centres: memory that grew with their product would give 4."""

        def largest_peak(xyz: Tensor) -> int:
            calls = [layer for layer, _ in pairs(_Sweep(xyz)).values()]
            for call in calls:  # once to load whatever it needs
                call()
            return max(peak_bytes(call, scenes.device) for call in calls)

        apart = 2 * (scenes.sweep.amax(0) - scenes.sweep.amin(0))
        return largest_peak(torch.cat([scenes.sweep, scenes.sweep + apart])) / largest_peak(scenes.sweep)

    for name, (pairs, calls) in _LAYERS.items():
        for call in calls:
            yield f"Layer {name}, {call} time: layer / native", partial(time_ratio, pairs, call)
        yield f"Layer {name} memory: two sweeps / one", partial(memory_ratio, pairs)
