"""A traced program is right for a new cloud, or is refused. Meta tensors give shapes."""

import numpy as np
import pytest
import torch
from torch import nn

import points_kernels as pk
from points_kernels import sparse
from points_kernels.sparse import SparseTensor
from support.clouds import assert_equal, voxel_coords

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*jit.*:DeprecationWarning"
)
needs_jit_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")


def voxels(points):
    return SparseTensor(points, nn.functional.pad((points * 999).int(), (1, 0)))


def there_and_back(points, weight):
    coarse = sparse.conv3d(voxels(points), weight, stride=2)
    return sparse.conv_transpose3d(coarse, weight, stride=2).feats


WEIGHT, RADIUS = torch.rand(2, 2, 2, 3, 3), torch.tensor(0.2)
TRACEABLE = {
    "sampling": lambda p: pk.furthest_point_sample(p, 5),
    "a radius in a constant tensor": lambda p: pk.ball_query(RADIUS, 4, p, p).idx,
    "an origin from the points": lambda p: pk.voxelize(p, 0.2, origin=p.amin(0)).coords,
    "devoxelize": lambda p: sparse.devoxelize(voxels(p), p, 1 / 999, origin=p.amin(0) / 999),
    "convolution": lambda p: there_and_back(p, WEIGHT),
    "a weight from the points": lambda p: there_and_back(p, WEIGHT * p.mean()),
    "pooling": lambda p: sparse.MaxPool3d(3, 2)(voxels(p)).feats,
    "a global maximum": lambda p: sparse.global_pool(voxels(p), "max", batch_size=1),
}
FROZEN = {
    "from_points": lambda p: SparseTensor.from_points(p, p, 0.2)[0].feats,
    "coalesce": lambda p: voxels(p).coalesce().feats,
    "a global mean": lambda p: sparse.global_pool(voxels(p)),
    "a ratio": lambda p: pk.furthest_point_sample(p, ratio=0.5),
    "a count from a shape": lambda p: pk.furthest_point_sample(p, p.shape[0] // 2),
    "a radius from the points": lambda p: pk.ball_query(p.mean(), 4, p, p).idx,
    "clusters": lambda p: pk.region_grow(p, p[:, 0].long(), radius=1, min_cluster_size=1)[0],
    "instances": lambda p: pk.instance_iou([torch.arange(3)], (p[:, 0] * 9).long()),
}


@needs_jit_trace
@pytest.mark.parametrize("name", TRACEABLE)
def test_a_jit_trace_serves_a_new_cloud(name):
    call, cloud = TRACEABLE[name], torch.rand(300, 3)
    traced = torch.jit.trace(call, torch.rand(50, 3) / 2, check_trace=False)
    torch.testing.assert_close(traced(cloud), call(cloud))


@needs_jit_trace
@pytest.mark.parametrize("name", FROZEN)
def test_a_jit_trace_that_would_keep_a_count_is_refused(name):
    with pytest.raises(RuntimeError, match=r"depends on the input, but torch\.jit\.trace would keep"):
        torch.jit.trace(FROZEN[name], torch.rand(50, 3))


@needs_jit_trace
def test_a_jit_trace_takes_a_buffer_for_a_constant():
    class Search(nn.Module):
        def __init__(self):
            super().__init__()
            self.radius = nn.Buffer(torch.tensor(0.2))

        def forward(self, points):
            return pk.ball_query(self.radius, 4, points, points).idx

    cloud = torch.rand(300, 3)
    assert_equal(torch.jit.trace(Search(), torch.rand(50, 3))(cloud), Search()(cloud))


@pytest.mark.parametrize(
    "make",
    [torch.tensor, np.array, lambda v: np.float32(v[0]), lambda v: [np.float64(v[0]), *v[1:]]],
    ids=["tensor", "array", "scalar", "list"],
)
def test_a_grid_given_as_data_compiles_whole(make):
    def call(points, size, origin):
        x, inverse = SparseTensor.from_points(points, points, size, origin=origin)
        return x.coords, inverse, sparse.devoxelize(x, points, size, origin=origin)

    torch.compiler.reset()
    compiled, points = torch.compile(call, fullgraph=True, backend="aot_eager"), torch.rand(200, 3)
    for size, origin in ([0.1, 0.2, 0.3], [0.0, 0.0, 0.0]), ([0.3, 0.2, 0.3], [-0.13, 0.0, 0.0]):
        arguments = points, make(size), make(origin)
        torch.testing.assert_close(compiled(*arguments), call(*arguments))
    with pytest.raises(RuntimeError, match="voxel_size must be above 0"):
        compiled(points, make([-0.1, 0.2, 0.3]), make(origin))


@pytest.mark.parametrize("shape", [(), (1,)])
def test_an_array_of_one_number_serves_as_that_number(shape):
    points, (radius, slots) = torch.rand(50, 3), (np.full(shape, value) for value in (0.3, 4))
    assert_equal(pk.ball_query(radius, slots, points, points).idx, pk.ball_query(0.3, 4, points, points).idx)
    assert_equal(pk.voxelize(points, [radius] * 3).coords, pk.voxelize(points, 0.3).coords)
    with pytest.raises(TypeError, match="k must be an int"):
        pk.knn(points, points, radius)


def test_layers_that_keep_their_sites_run_on_meta_tensors():
    with torch.device("meta"):
        layers = [sparse.Conv3d(3, 4), sparse.BatchNorm(4), sparse.ReLU(), sparse.MaxPool3d(3, 1)]
        net = sparse.Sequential(*layers, sparse.ConvTranspose3d(4, 5), sparse.Linear(5, 6))
    out = net(SparseTensor(torch.rand(9, 3), voxel_coords(9)).to("meta")).feats
    out.sum().backward()
    assert (out.shape, net[0].weight.grad.shape) == ((9, 6), (3, 3, 3, 3, 4))


@pytest.mark.parametrize("kind", [sparse.Conv3d, sparse.ConvTranspose3d])
def test_convolutions_take_a_device_and_a_dtype(kind):
    made = kind(2, 3, device="meta", dtype=torch.float64).parameters()
    assert [(part.device.type, part.dtype) for part in made] == [("meta", torch.float64)] * 2
    assert nn.utils.skip_init(kind, 2, 3).weight.is_cpu
