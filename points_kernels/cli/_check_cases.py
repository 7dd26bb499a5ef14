"""The calls that `check` compares. Between them they reach every CUDA kernel."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import points_kernels as pk

from .._core.dtypes import acc_dtype
from ..compat import torch_scatter
from ..ops.conv import Fusion
from ..ops.grouped import group_linear
from ..ops.norm import NOT_TRACKED, Epilogue, Running, batch_norm, batch_statistics, normalise
from ..ops.norm_max import normalise_max, normalise_max_grad
from ..ops.spaced_neighbours import spaced_neighbours
from ..sparse import AvgPool3d, MaxPool3d, SparseTensor, conv3d, conv_transpose3d, devoxelize, global_pool
from ..sparse._conv import convolve
from . import _check_boxes


class Case(NamedTuple):
    name: str
    op: Callable[..., Any]
    inputs: tuple[Tensor, ...]
    exact: bool = False
    """Whether even float results must be identical."""
    deterministic: bool = False
    tf32: bool = False
    runs: int = 1
    """Every run must give the same bits."""
    gradients: bool = True


def _lattice(*shape: int, dtype: torch.dtype) -> Tensor:
    """Points whose many near ties are decided by rounding, and a few that are not finite."""
    points = torch.randint(24, (*shape, 3)) * 0.1
    if dtype.is_floating_point:
        points[..., 5::97, 1] = torch.nan
    return points.to(dtype)


def _batch(*sizes: int) -> Tensor:
    return torch.repeat_interleave(torch.tensor(sizes))


def _sampling(dtype: torch.dtype) -> Iterator[Case]:
    yield Case(
        "sampling, dense", partial(pk.furthest_point_sample, npoint=20), (_lattice(2, 300, dtype=dtype),)
    )
    batch = _batch(40, 0, 2100, 8300)

    def packed(xyz: Tensor, batch: Tensor) -> Tensor:
        return pk.furthest_point_sample(xyz, ratio=0.002, batch=batch, start=3)

    yield Case("sampling, small and large clouds", packed, (_lattice(len(batch), dtype=dtype), batch))

    def counted(xyz: Tensor, batch: Tensor, counts: Tensor) -> Tensor:
        return pk.furthest_point_sample(xyz, counts, batch=batch)

    inputs = _lattice(100, dtype=dtype), _batch(40, 0, 10, 50), torch.tensor([7, 0, 0, 12])
    yield Case("sampling, a count for each cloud", counted, inputs)
    wide = _lattice(2, 300, dtype=dtype).view(2, 150, 6)
    yield Case("sampling in six dimensions", partial(pk.furthest_point_sample, npoint=20), (wide,))


def _searches(dtype: torch.dtype, multiprocessors: int) -> Iterator[Case]:
    def every_search(x: Tensor, y: Tensor) -> tuple[Any, ...]:
        balls = (pk.ball_query(0.3, 12, x, y, sort=sort) for sort in (False, True))
        return pk.knn(x, y, 40), pk.three_nn(y, x).idx, pk.radius_search(x, y, 0.3), *balls

    for size, points, centres in (("small", 500, 30), ("large", 4200, 64 * multiprocessors)):
        clouds = _lattice(points, dtype=dtype), _lattice(centres, dtype=dtype)
        yield Case(f"searches, {size} cloud", every_search, clouds, exact=True)
    features = torch.randn(2, 90, 17).to(dtype)
    yield Case("knn in feature space", partial(pk.knn, k=5), (features, features[:, :20]), exact=True)

    def short_and_long_lists(x: Tensor, y: Tensor) -> list[pk.Neighbours]:
        return [pk.knn(x, y, k) for k in (20, 70)]

    x, y = (_lattice(2, 7 * rows, dtype=dtype).view(2, rows, 21) for rows in (140, 2 * multiprocessors + 9))
    yield Case("knn in feature space, many centres", short_and_long_lists, (x, y), exact=True)

    def few_nearest(x: Tensor, y: Tensor) -> list[pk.Neighbours]:
        return [pk.knn(x, y, k) for k in (1, 3)]

    def strict_balls(x: Tensor, y: Tensor) -> tuple[Any, ...]:
        return pk.ball_query(0.7, 5, x, y, inclusive=False).edges(), pk.radius_search(
            x, y, 0.7, inclusive=False
        )

    def spaced_balls(x: Tensor) -> pk.Neighbours:
        return spaced_neighbours(pk.radius_search(x, x[:20], 0.7), 9)

    yield Case("evenly spaced neighbours", spaced_balls, (_lattice(200, dtype=dtype),), exact=True)
    clouds = _lattice(2, 70, dtype=dtype), _lattice(2, 150, dtype=dtype)
    yield Case("the few nearest to many centres", few_nearest, clouds, exact=True)
    clouds = _lattice(8400, dtype=dtype).view(-1, 6), _lattice(128 * multiprocessors, dtype=dtype).view(-1, 6)
    yield Case("strict balls in six dimensions", strict_balls, clouds, exact=True)
    yield Case(
        "normals",
        partial(pk.estimate_normals, viewpoint=(0, 0, 9)),
        (_lattice(200, dtype=dtype),),
        exact=True,
    )


def _voxels(dtype: torch.dtype) -> Iterator[Case]:
    points, batch = _lattice(600, dtype=dtype), _batch(200, 0, 400)

    def voxelize(points: Tensor, batch: Tensor) -> list[pk.Voxels]:  # keys of 32 bits, of 64, and of more
        return [pk.voxelize(points, size, batch=batch) for size in (0.3, 1e-4, 1e-8)]

    yield Case("voxelize", voxelize, (points, batch))

    def codes(cells: Tensor) -> tuple[Tensor, Tensor]:
        return pk.curve_codes(cells), pk.curve_codes(cells, "hilbert")

    yield Case("curve codes", codes, (torch.randint(2**21, (300, 3)),))


def _features(dtype: torch.dtype) -> Iterator[Case]:
    for layout, shape, clouds in (("dense", (2, 12, 50), (2,)), ("packed", (50, 12), ())):
        features, idx = torch.randn(shape).to(dtype), torch.randint(-1, 50, (*clouds, 40, 3))
        distinct, weight = torch.randperm(50)[:30].expand(*clouds, 30), torch.rand(idx.shape).to(dtype)
        x, y = _lattice(*clouds, 50, dtype=dtype), _lattice(*clouds, 40, dtype=dtype)
        yield Case(f"gathering, {layout}", pk.gather_operation, (features, distinct), exact=True)
        yield Case(f"grouping, {layout}", pk.grouping_operation, (features, idx))
        yield Case(f"grouping, {layout}, ordered", pk.grouping_operation, (features, idx), deterministic=True)
        yield Case(f"interpolation, {layout}", pk.three_interpolate, (features, idx, weight))
        yield Case(f"knn_interpolate, {layout}", pk.knn_interpolate, (features, x, y))
    yield Case(
        "gathering bytes", pk.gather_operation, (torch.arange(50, dtype=torch.uint8)[:, None], distinct)
    )
    for reduce in ("sum", "max"):
        crowded = torch.randn(4200, 2).to(dtype), (torch.randperm(4200) - 4000).clamp(min=0)
        yield Case(
            f"scatter {reduce}, one crowded group", partial(pk.scatter, size=200, reduce=reduce), crowded
        )
    for reduce, groups in (("sum", 200), ("mean", 2), ("max", 2), ("min", 200)):
        inputs = torch.randn(400, 5).to(dtype), torch.randint(-1, groups, (400,))
        yield Case(f"scatter {reduce}", partial(pk.scatter, size=groups, reduce=reduce), inputs)
    yield Case("scatter, with winners", partial(pk.scatter, size=200, reduce="min", return_arg=True), inputs)


def _segments(dtype: torch.dtype) -> Iterator[Case]:
    indptr = torch.tensor([2, 5, 5, 6, 40, 290, 297])
    for reduce in ("sum", "mean", "max", "min"):
        inputs = torch.randn(300, 5).to(dtype), indptr
        yield Case(f"segment_csr {reduce}", partial(torch_scatter.segment_csr, reduce=reduce), inputs)
    yield Case("gather_csr", torch_scatter.gather_csr, (torch.randn(6, 5).to(dtype), indptr))


def _composed(dtype: torch.dtype) -> Iterator[Case]:
    a, b = (torch.rand(2, 2, 60, 3) * 2 - 1).to(dtype)
    yield Case("chamfer_dist", pk.chamfer_dist, (a, b))
    yield Case("gradients of distances", partial(pk.knn, k=4), (a, b))
    yield Case("gridding", partial(pk.gridding, scale=3), (a,))
    yield Case("cubic_feature_sampling", pk.cubic_feature_sampling, (a, torch.randn(2, 3, 4, 4, 4).to(dtype)))

    def instances(pos: Tensor, labels: Tensor) -> tuple[Any, ...]:
        clusters = pk.region_grow(pos, labels, radius=0.6, min_cluster_size=2)
        return clusters, pk.instance_iou(clusters, labels + 1)

    yield Case("region_grow, instance_iou", instances, (a[0], torch.randint(2, (60,))))

    def pooled(feats: Tensor, coords: Tensor, points: Tensor) -> tuple[Tensor, ...]:
        x = SparseTensor(feats, coords)
        return MaxPool3d(2)(x).feats, AvgPool3d(3, 2)(x).feats, global_pool(x), devoxelize(x, points, 0.3)

    yield Case("pooling, devoxelize", pooled, (torch.randn(50, 4).to(dtype), _sites(50), b[0]))


def _sites(rows: int) -> Tensor:
    """Half of a cube's cells, in no order."""
    side = int((2 * rows) ** (1 / 3)) + 1
    cells = torch.unravel_index(torch.randperm(side**3)[:rows], (1, side, side, side))
    return (torch.stack(cells, dim=1) - torch.tensor([0, 1, 2, 1])).int()


def _convolution(
    dtype: torch.dtype,
    name: str,
    rows: int,
    size: int,
    channels: tuple[int, int],
    conv: Any = conv3d,
    **options: Any,
) -> Case:
    def op(feats: Tensor, coords: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        out = conv(SparseTensor(feats, coords, 2), weight, bias, **options)
        return out.feats, out.coords

    shapes = (rows, channels[0]), (size, size, size, channels[0] // options.get("groups", 1), channels[1])
    feats, weight, bias = (torch.randn(shape).to(dtype) for shape in (*shapes, channels[1:]))
    return Case(f"convolution, {name}", op, (feats, _sites(rows), weight, bias))


def _at_each_precision(dtype: torch.dtype, tiled: list[Case]) -> Iterator[Case]:
    yield from tiled
    if dtype == torch.float32:
        yield from (each._replace(name=f"{each.name}, TF32", tf32=True) for each in tiled)


def _convolutions(dtype: torch.dtype, multiprocessors: int) -> Iterator[Case]:
    case = partial(_convolution, dtype)
    tiled = [
        case("4 to 32, many tiles", 128 * multiprocessors, 3, (4, 32)),
        case("5x5x5 stem, 3 to 20", 70, 5, (3, 20)),
        case("72 to 48, split", 40, 3, (72, 48)),
        case("strided, 19 to 136", 90, 2, (19, 136), stride=2),
    ]
    if dtype != torch.float64:  # which has no tensor cores
        few = (
            48 // dtype.itemsize
        )  # channels: too many to share a step with other taps, too few for a deep tile
        tiled += [
            case(f"{few} to {width}, tall tiles", 128 * blocks * multiprocessors + 5, 2, (few, width))
            for width, blocks in ((24, 4), (64, 3), (72, 2))
        ]
        tiled.append(case("128 to 72, deep tiles", 128 * multiprocessors - 50, 2, (128, 72)))
    yield from _at_each_precision(dtype, tiled)
    yield case("64 taps, grouped", 40, 4, (6, 9), groups=3)
    yield case("expanding, depthwise", 40, 3, (40, 40), groups=40, expand=True, stride=2)
    yield case("generative", 30, 2, (8, 8), conv_transpose3d, stride=2, generative=True)


def _norms(dtype: torch.dtype) -> Iterator[Case]:
    rows, channels, wide = 300, 44, acc_dtype(dtype)
    feats, residual = torch.randn(2, rows, channels).to(dtype)
    weight, bias, mean = torch.randn(3, channels).to(wide)

    def training(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> list[Tensor]:
        mean, variance = torch.zeros_like(weight), torch.ones_like(weight)
        result, _ = batch_norm(x, Running(mean, variance, None, 0.1), weight, bias, 1e-5, residual, True)
        with torch.no_grad():
            evaluated = normalise(x, mean, variance, weight, bias, 1e-5, residual, True)
        return [result, mean, variance, evaluated]

    yield Case("batch norm, ReLU", training, (feats, weight, bias))
    yield Case("batch norm, residual, ReLU", training, (feats, weight, bias, residual))

    @torch.no_grad()
    def evaluation(x: Tensor, coords: Tensor, kernel: Tensor, *norm: Tensor) -> Tensor:
        fusion = Fusion(epilogue=Epilogue(norm[0], norm[1], norm[2], norm[3], 1e-5, x, True))
        return convolve(SparseTensor(x, coords), kernel, None, 1, None, 1, 1, False, fusion).feats

    kernel, variance = torch.randn(3, 3, 3, channels, channels).to(dtype), torch.rand(channels).to(wide) + 1
    inputs = feats, _sites(rows), kernel, mean, variance, weight, bias
    yield Case("convolution, with norm, residual and ReLU", evaluation, inputs)


def _set_abstraction(dtype: torch.dtype) -> Iterator[Case]:
    """Its kernels one by one. In a whole layer, a rounding could hand a maximum's gradient to another row."""
    points, centres, slots, channels, wide = 50, 30, 5, 44, acc_dtype(dtype)
    norm = *torch.randn(3, channels).to(wide), torch.rand(channels).to(wide) + 1

    @torch.no_grad()
    def first_layer(xyz: Tensor, idx: Tensor, projected: Tensor, kernel: Tensor, *norm: Tensor) -> Any:
        epilogue = Epilogue(mean=norm[2], variance=norm[3], weight=norm[0], bias=norm[1], relu=True)
        return group_linear(xyz, xyz[:centres], idx, 0.3, projected, kernel, *epilogue)

    idx, kernel = torch.randint(-1, points, (centres, slots)), torch.randn(channels, 7).to(dtype)
    for positions in (torch.float32, torch.float64):
        inputs = torch.rand(points, 3, dtype=positions), idx, torch.randn(points, channels).to(dtype), kernel
        yield Case(f"grouped linear layer, {positions} positions", first_layer, (*inputs, *norm))

    @torch.no_grad()
    def last_norm(x: Tensor, grad: Tensor, weight: Tensor, bias: Tensor, *sums: Tensor) -> Any:
        terms = *batch_statistics(x.flatten(0, 1), *NOT_TRACKED), weight, bias, 1e-5
        pooled, winners = normalise_max(x, *terms, None, True)
        return pooled, winners, normalise_max_grad(grad, x, winners, *terms, *sums)

    x, grad = torch.randn(centres, slots, channels).to(dtype), torch.randn(centres, channels).to(dtype)
    yield Case("batch norm, ReLU, maximum", last_norm, (x, grad, *norm))


def stress_cases(dtype: torch.dtype, multiprocessors: int) -> Iterator[Case]:
    """The wide tiles on a full GPU, again and again, since a fault of timing shows only there."""
    # On an H100 that is 100,000 rows, and few enough of the widest that their tiles are split.
    wide = [
        _convolution(dtype, f"{width} to {width}, repeated", rows * multiprocessors, 3, (width, width))
        for width, rows in ((64, 768), (128, 768), (256, 24))
    ]
    yield from _at_each_precision(dtype, [each._replace(runs=20) for each in wide])


def cases(dtype: torch.dtype, multiprocessors: int) -> Iterator[Case]:
    """Sizes grow with the GPU, since the choice of kernel depends on whether the work fills it."""
    yield from _sampling(dtype)
    # Their distances are exact, but their gradients are sums, which a case of `_composed` checks.
    yield from (case._replace(gradients=False) for case in _searches(dtype, multiprocessors))
    yield from _voxels(dtype)
    yield from _features(dtype)
    yield from _segments(dtype)
    yield from _composed(dtype)
    clouds = torch.randint(6, (2, 2, min(20 * multiprocessors, 2100), 3)).to(dtype)  # with many ties
    yield Case("earth_movers_distance", partial(pk.earth_movers_distance, tolerance=0.02), tuple(clouds))
    yield from _convolutions(dtype, multiprocessors)
    yield from _norms(dtype)
    yield from _set_abstraction(dtype)
    yield from (Case(*call, exact=True) for call in _check_boxes.exact_calls(dtype))
    yield from (Case(*call) for call in _check_boxes.summing_calls(dtype))
