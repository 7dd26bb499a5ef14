"""Calls of `torch.ops.points_kernels.*` that skip Python's checks, each with one argument spoilt.

Such a call may raise, or return if it is still well formed. It must never touch memory that is not its own,
which the emulator and the sanitizers report.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import points_kernels as pk
from emulator import emulated
from points_kernels.sparse import AvgPool3d, BatchNorm, Conv3d, MaxPool3d, ReLU, SparseTensor, conv3d
from points_kernels.sparse._fusion import Shortcut, run_layers
from support.clouds import batch_of, voxel_coords
from support.routes import ROUTES

OPS = [
    name.removeprefix("points_kernels::")
    for name in sorted(torch._C._dispatch_get_registrations_for_dispatch_key("CPU"))
    if name.startswith("points_kernels::")
]


class Record(TorchDispatchMode):
    def __init__(self, name):
        super().__init__()
        self.op, self.calls = getattr(torch.ops.points_kernels, name).default, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is self.op:
            self.calls.append(args)
        return op(*args, **(kwargs or {}))


def use_every_op():
    x, batch, idx = torch.rand(9, 3, requires_grad=True), batch_of([4, 0, 5]), torch.randint(-1, 3, (3, 2))
    batches, weight = {"batch_x": batch, "batch_y": batch}, torch.rand(2, 1, 2, 3, 2, requires_grad=True)
    for points, rows, options in (x, idx, batches), (x.view(1, 3, 9).mT, idx[None], {}):
        pk.furthest_point_sample(points, 2, batch=options.get("batch_x"))
        pk.knn(points, points, 2, **options)
        pk.ball_query(0.5, 2, points, points, **options)
        pk.grouping_operation(points, rows).sum().backward()
        pk.three_interpolate(points, rows, torch.rand(rows.shape, requires_grad=True)).sum().backward()
    pk.furthest_point_sample(x, ratio=0.5, batch=batch)
    pk.radius_search(x, x, 0.5, **batches)
    pk.voxelize(x, 0.5, batch=batch)
    pk.scatter(x, batch, 3, "max")
    pk.region_grow(x, batch, batch, radius=1)
    voxels = SparseTensor(x, voxel_coords(9, 2))
    for route in ROUTES:
        with route():
            conv3d(voxels, weight, torch.rand(2), stride=(2, 1, 1)).feats.sum().backward()
    norm = BatchNorm(3)
    run_layers([norm, Shortcut(lambda: voxels), ReLU()], voxels).feats.sum().backward()
    for layer in MaxPool3d(2), AvgPool3d((2, 4, 4), 2):  # a large kernel has another kind of map
        layer(voxels).feats.sum().backward()
    with torch.no_grad():
        norm.eval()(voxels)
        run_layers([Conv3d(3, 3, (3, 1, 1)), norm, Shortcut(lambda: voxels), ReLU()], voxels)


def spoilt_tensors(tensor):
    for axis, size in enumerate(tensor.shape):
        yield tensor.narrow(axis, 0, size // 2).clone()
        yield tensor.narrow(axis, 0, 0).clone()
        yield torch.cat([tensor, tensor], axis)
    yield tensor.new_zeros(())
    for dtype in torch.bool, torch.int16, torch.float16, torch.float64:
        yield tensor.to(dtype)
    if tensor.is_floating_point():
        yield torch.full_like(tensor, torch.nan)
    elif count := tensor.numel():
        yield tensor.flip(0)
        yield tensor + 1
        for value in -2, 1000, torch.iinfo(tensor.dtype).min, torch.iinfo(tensor.dtype).max:
            for place in {0, count // 2, count - 1}:
                yield tensor.flatten().index_fill(0, torch.tensor(place), value).view(tensor.shape)


def spoilt(value):
    if isinstance(value, torch.Tensor):
        return spoilt_tensors(value.detach())
    if isinstance(value, list):
        return [[], value * 2, *([item] * 3 for item in spoilt(value[0]))]
    by_type = {
        bool: [not value],
        int: [-(2**63), -1, 0, 1000, 2**31, 2**63 - 1],
        float: [-1.0, 0.0, torch.nan, torch.inf],
        str: [""],
    }
    return by_type.get(type(value), [])


def assert_contained(name):
    with Record(name) as record:
        use_every_op()
    assert record.calls
    for args in record.calls:
        for position, value in enumerate(args):
            for wrong in spoilt(value):
                try:
                    with torch.no_grad():
                        record.op(*args[:position], wrong, *args[position + 1 :])
                except ValueError:
                    pass
                except RuntimeError as error:
                    assert "device assert" in str(error), f"argument {position} = {wrong}"


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("name", OPS)
def test_on_the_cpu(name):
    assert_contained(name)


@pytest.mark.parametrize("name", OPS)
def test_on_emulated_cuda(name):
    """A real GPU is left out, since its first device assert would spoil every later test."""
    with emulated():
        assert_contained(name)
