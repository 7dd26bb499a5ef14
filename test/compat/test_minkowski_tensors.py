"""The MinkowskiEngine layer's tensors and fields, and the layers that have no window."""

import copy
import pickle
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from points_kernels.compat import MinkowskiEngine as ME
from support.clouds import assert_equal
from support.minkowski_oracle import assert_holds, floored, moved, random_tensor, table_of

Mode = ME.SparseTensorQuantizationMode


def random_field(ndim=3, rows=60, device="cpu", **options):
    points = torch.cat([torch.randint(3, (rows, 1)), torch.rand(rows, ndim) * 8 - 4], 1)
    return ME.TensorField(torch.randn(rows, 2).double(), points, device=device, **options)


def test_a_tensor_shares_nothing_with_what_it_was_made_from():
    features, coordinates = -torch.ones(2, 1), torch.tensor([[0, 4], [0, -2]], dtype=torch.int32)
    x = ME.SparseTensor(features, coordinates, tensor_stride=2)
    coordinates += 1
    x.C[:] = 7
    assert ME.MinkowskiReLU(inplace=True)(x).C.tolist() == [[0, 4], [0, -2]]
    assert features.tolist() == [[-1], [-1]]


def test_other_coordinates_are_floored_with_a_warning():
    with pytest.warns(UserWarning, match="floored to int32"):
        x = ME.SparseTensor(
            torch.tensor([[True], [False], [False]]), torch.tensor([[0, -0.5], [0, 2], [0, -1]])
        )
    assert (x.C.tolist(), x.F.tolist()) == ([[0, -1], [0, 2]], [[True], [False]])
    assert x.slice(x).F.tolist() == [[True], [False], [True]]


def test_attributes_and_methods_that_change_the_object():
    x = random_tensor(2, stride=(2, 3), rows=5)
    assert (x.D, x.dimension, x.tensor_stride, len(x), x.size()) == (2, 2, [2, 3], 5, (5, 2))
    assert x.coordinate_map_key.get_key() == ([2, 3], "") and x.coordinate_map_key.get_coordinate_size() == 3
    assert x.float() is x and x.dtype == torch.float32
    assert x.requires_grad_().requires_grad and not x.detach().requires_grad
    x._F = torch.ones(5, 7)
    assert x.F is x.features is x._F and x.shape == (5, 7)


def test_a_shared_manager():
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        first, second = random_tensor(), random_field()
        ME.clear_global_coordinate_manager()
        assert first.coordinate_manager is second.coordinate_manager is not random_tensor().coordinate_manager
    finally:
        ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER)
        ME.clear_global_coordinate_manager()
    assert random_tensor().coordinate_manager is not random_tensor().coordinate_manager


@pytest.mark.parametrize("kind", [ME.SparseTensor, ME.TensorField])
def test_decomposition_lists_every_batch_id(kind):
    x = kind(torch.arange(3.0)[:, None], torch.tensor([[2, 5], [0, 1], [2, 3]], dtype=torch.int32))
    assert [rows.tolist() for rows in x.decomposition_permutations] == [[1], [], [0, 2]]
    coordinates, features = x.decomposed_coordinates_and_features
    assert [part.tolist() for part in coordinates] == [[[1]], [], [[5], [3]]]
    assert [part.tolist() for part in features] == [[[1]], [], [[0], [2]]]
    assert_close((x.decomposed_coordinates, x.decomposed_features), (coordinates, features))
    assert_close((x.coordinates_at(2), x.features_at(2)), (coordinates[2], features[2]))
    assert_close(x.coordinates_and_features_at(0), (coordinates[0], features[0]))


def test_a_union_of_strides_has_the_finest(device):
    a = random_tensor(2, stride=(2, 4), device=device)
    b, c = (random_tensor(2, stride=s, device=device, manager=a.coordinate_manager) for s in ((3, 2), 4))
    tables, zero = [table_of(x) for x in (a, b, c)], torch.zeros(2).double()
    union = ME.MinkowskiUnion()(a, b, c)
    assert union.tensor_stride == [2, 2]
    assert_holds(union, {site: sum(t.get(site, zero) for t in tables) for t in tables for site in t})
    assert_holds(
        a / b, tables[0] | {site: tables[0].get(site, zero) / row for site, row in tables[1].items()}
    )


@pytest.mark.parametrize("make", [random_tensor, random_field])
def test_arithmetic_and_joins_on_one_key(make):
    x = make()
    y, features = ME.MinkowskiTanh()(x), x.F.clone()
    stack = torch.stack([features, y.F, y.F])
    assert_close(ME.cat(x, y).F, torch.cat([features, y.F], 1))
    assert_close([join([x, y, y]).F for join in (ME.sum, ME.mean)], [stack.sum(0), stack.mean(0)])
    assert_close(ME.var(x, y, y).F, stack.var(0, correction=0))
    assert_close(ME.MinkowskiStackSum(nn.Identity(), ME.MinkowskiTanh())(x).F, features + y.F)
    assert_close(((x - y) * 2 / y.F).F, (features - y.F) * 2 / y.F)
    before = x.F
    x += y
    x *= y
    x -= y
    assert x.F is before and type(ME.cat(x, y)) is type(x)
    assert_close(before, (features + y.F) * y.F - y.F)


@pytest.mark.parametrize("ids", [[0], [0, 1, 2, 3, 4], [1, 4, 9]], ids=str)
@pytest.mark.parametrize(("kind", "reduce"), [("Sum", torch.sum), ("Avg", torch.mean), ("Max", torch.amax)])
def test_global_pooling_and_broadcast_pair_rows_with_their_own_cloud(device, ids, kind, reduce):
    """The original mixes up three clouds or more, refuses gaps, and has a wrong gradient for one maximum."""
    coordinates = random_tensor(rows=40, clouds=len(ids)).C
    places = coordinates[:, 0].long()
    coordinates[:, 0] = torch.tensor(ids)[places]
    features = torch.randn(40, 2, dtype=torch.float64, requires_grad=True)
    x = ME.SparseTensor(features, coordinates, device=device)
    pooled = getattr(ME, f"MinkowskiGlobal{kind}Pooling")()(x)
    assert pooled.C.tolist() == [[b, 0, 0, 0] for b in ids] and pooled.tensor_stride == [0, 0, 0]
    expected = torch.stack([reduce(features[places == place], 0) for place in range(len(ids))])
    actual = ME.MinkowskiBroadcast()(x, pooled).F.cpu()
    assert_close((pooled.F.cpu(), actual), (expected, expected[places]))
    weights = torch.randn_like(actual)
    assert_close(*(torch.autograd.grad(out, features, weights) for out in (actual, expected[places])))


def test_global_pooling_keeps_a_row_for_every_cloud_of_the_manager():
    field, pool = random_field(), ME.MinkowskiGlobalMaxPooling()
    x = field.sparse()
    pruned = pool(ME.MinkowskiPruning()(x, x.C[:, 0] == 1))
    assert_close(pruned.F, pool(x).F * torch.tensor([[0], [1], [0]]))
    maxima = torch.stack([part.amax(0) for part in field.decomposed_features])
    assert_close(ME.cat(pool(field), pruned).F[:, :2], maxima)
    assert_close(pool(field).slice(field).F, maxima[field.C[:, 0].long()])
    assert len(pool(random_tensor(clouds=5, rows=100, manager=x.coordinate_manager))) == 5


@pytest.mark.parametrize("ndim", [1, 2, 3])
@pytest.mark.parametrize("first_stride", [1, 2])
def test_slicing_works_from_any_stride(device, ndim, first_stride):
    """The original scrambles the rows, or crashes if the field was never quantised at stride 1."""
    field = random_field(ndim, device=device)
    coarse = ME.MinkowskiSumPooling(3, 3, dimension=ndim)(field.sparse(first_stride))
    coarse = ME.MinkowskiPruning()(coarse, coarse.C[:, 1] >= 0)
    table, zero = table_of(coarse), torch.zeros(2).double()
    rows = torch.stack([table.get(floored(point, coarse.tensor_stride), zero) for point in field.C.tolist()])
    assert_equal(coarse.cat_slice(field).F, torch.cat([rows, field.F.cpu()], 1))


@pytest.mark.parametrize(
    ("mode", "reduce"),
    [(Mode.MAX_POOL, torch.amax), (Mode.UNWEIGHTED_SUM, torch.sum), (Mode.RANDOM_SUBSAMPLE, torch.select)],
)
def test_a_field_merges_onto_new_or_given_sites(mode, reduce):
    """The original clips the maximum at zero."""
    field, groups = random_field(2, quantization_mode=mode), {}
    for point, row in zip(field.C.tolist(), field.F, strict=True):
        groups.setdefault(floored(point, (2, 3)), []).append(row)
    arguments = (0, 0) if reduce is torch.select else (0,)
    expected = {site: reduce(torch.stack(rows), *arguments) for site, rows in groups.items()}
    x = field.sparse((2, 3))
    assert list(table_of(x)) == list(expected) and (x.F < 0).any()
    assert_holds(x, expected)
    other = random_tensor(2, stride=(2, 3), manager=field.coordinate_manager)
    onto = field.sparse(coordinate_map_key=other.coordinate_map_key)
    assert_holds(onto, {site: expected.get(site, torch.zeros(2).double()) for site in table_of(other)})


@pytest.mark.parametrize(
    ("ndim", "stride", "spacing"), [(1, [3], None), (2, [2, 3], 1), (3, [2, 1, 2], None)]
)
def test_interpolation(device, ndim, stride, spacing):
    x, points = random_tensor(ndim, stride, spacing, device=device), random_field(ndim).C.double()
    table, expected = table_of(x), torch.zeros(len(points) + 3, 2).double()
    for row, point in enumerate(points):
        for offset in product(*((0, step) for step in stride)):
            corner = moved(floored(point.tolist(), stride), offset)
            weight = (1 - (point[1:] - torch.tensor(corner[1:])).abs() / torch.tensor(stride)).prod()
            expected[row] += weight * table.get(corner, 0)
    nowhere = torch.tensor([[0, *[value] * ndim] for value in (torch.nan, 2e9, -1e30)])
    layer = ME.MinkowskiInterpolation(return_kernel_map=True, return_weights=True)
    out, (in_rows, out_rows), weights = layer(x, torch.cat([points, nowhere]).to(device))
    assert_close(out.cpu(), expected)
    assert_close(torch.zeros_like(out).index_add(0, out_rows, x.F[in_rows] * weights[:, None]), out)


@pytest.mark.parametrize("ndim", [1, 3])
def test_splatting_is_the_adjoint_of_interpolation(ndim):
    field = random_field(ndim)
    x = field.splat()
    probe = x * 0 + torch.randn_like(x.F)
    assert_close(x.F.sum(0), field.F.sum(0))
    assert_close((x.F * probe.F).sum(), (field.F * probe.interpolate(field).F).sum())


def test_dense_and_coo_forms():
    coordinates = torch.tensor([[1, 4, -2], [0, 2, 0]], dtype=torch.int32)
    x, corner = ME.SparseTensor(torch.tensor([[5.0], [7]]), coordinates, 2), torch.IntTensor([2, -2])
    grid, least, stride = x.dense(min_coordinate=corner)
    assert grid.tolist() == [[[[0, 7], [0, 0]]], [[[0, 0], [5, 0]]]]
    assert (least.tolist(), stride.tolist()) == ([[2, -2]], [2, 2])
    spread = x.dense(torch.Size([3, 9, 4, 4]), corner, contract_stride=False)[0]
    assert spread.shape == (3, 1, 4, 4) and spread.nonzero().tolist() == [[0, 0, 0, 2], [1, 0, 2, 0]]
    assert_equal(x.sparse()[0].to_dense(), grid.movedim(1, -1))
    assert x.sparse(max_coords=torch.IntTensor([6, 0]))[0].shape == (2, 3, 2, 1)
    assert ME.to_sparse(grid.movedim(1, -1), "BXXC").C.tolist() == [[0, 0, 1], [1, 1, 0]]
    everything = ME.MinkowskiToSparseTensor()(grid)
    assert len(everything) == 8 and len(ME.MinkowskiToSparseTensor(coordinates=everything.C)(grid)) == 2
    assert_equal(ME.MinkowskiToDenseTensor()(everything), grid)


ACTIVATIONS = [kind for kind in ME.MinkowskiNonlinearityBase.__subclasses__() if kind.__name__ in ME.__all__]


@pytest.mark.parametrize("kind", ACTIVATIONS, ids=lambda kind: kind.__name__)
def test_an_activation_is_torchs(kind):
    name = kind.__name__.removeprefix("Minkowski")
    arguments = {"Threshold": (0.1, 3), "Softmax": (1,), "Softmin": (1,), "LogSoftmax": (1,)}.get(name, ())
    layer, stock = kind(*arguments).eval(), getattr(nn, name)(*arguments).double().eval()
    assert list(layer.state_dict()) == [f"module.{key}" for key in stock.state_dict()]
    for x in (random_tensor(), random_field()):
        out = layer(x)
        assert type(out) is type(x) and out.coordinate_key == x.coordinate_key
        assert_close(out.F, stock(x.F), rtol=1e-6, atol=0)


def test_functional():
    x, labels = random_tensor(), torch.randint(2, (24,))
    assert_equal(ME.MinkowskiFunctional.leaky_relu(x, 0.3).F, functional.leaky_relu(x.F, 0.3))
    assert_equal(ME.MinkowskiFunctional.normalize(x, p=1).F, functional.normalize(x.F, p=1))
    assert_equal(ME.MinkowskiFunctional.cross_entropy(x, labels), functional.cross_entropy(x.F, labels))
    names = [
        name for name, value in vars(ME.MinkowskiFunctional).items() if "nn.functional." in str(value.__doc__)
    ]
    assert len(names) == 46 and all(callable(getattr(functional, name)) for name in names)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_and_pickles_keep_the_managers_sets(duplicate):
    field = random_field()
    up = ME.MinkowskiConvolutionTranspose(2, 2, 3, 2, dimension=3).double()
    coarse = ME.MinkowskiMaxPooling(2, 2, dimension=3)(field.sparse())
    expected = up(coarse).slice(field).F
    up_copy, coarse_copy, field_copy = duplicate((up, coarse, field))
    assert coarse_copy.coordinate_manager is field_copy.coordinate_manager is not field.coordinate_manager
    assert_equal(up_copy(coarse_copy).slice(field_copy).F, expected)
    assert_equal(field_copy.sparse().C, up(coarse).C)


def test_bad_input():
    x, field = random_tensor(), random_field()
    features, coordinates, manager, key = x.F, x.C, x.coordinate_manager, x.coordinate_map_key
    make, twice = ME.SparseTensor, torch.zeros(24, 4).int()
    pruned, few = ME.MinkowskiPruning()(x, coordinates[:, 1] > 0), random_tensor(clouds=1)
    for error, message, call in [
        (NotImplementedError, "at most 3 spatial axes", lambda: make(features, torch.zeros(24, 5).int())),
        (NotImplementedError, "at most 3 spatial axes", lambda: ME.TensorField(features, torch.zeros(24, 7))),
        (ValueError, "give either coordinates, or a key", lambda: make(features)),
        (ValueError, "give either coordinates, or a key", lambda: make(features, coordinate_map_key=key)),
        (ValueError, r"coordinates must have shape \[24, 1 \+ D\]", lambda: make(features, coordinates[1:])),
        (
            ValueError,
            r"features must have shape \[24, C\]",
            lambda: make(features[1:], None, 1, key, manager),
        ),
        (ValueError, "manager has 3 spatial axes", lambda: make(features, twice[:, 1:], 1, None, manager)),
        (ValueError, "23 coordinates are dup", lambda: make(features, twice, quantization_mode=Mode(3))),
        (ValueError, "must be finite", lambda: ME.TensorField(features, twice / 0).sparse()),
        (ValueError, "quantization_mode must be one of", lambda: field.sparse(quantization_mode=Mode(3))),
        (ValueError, "must share a coordinate manager", lambda: x + random_tensor()),
        (ValueError, "must share a coordinate manager", lambda: ME.MinkowskiUnion()(x, random_tensor())),
        (ValueError, "must have the same key", lambda: ME.cat(x, pruned)),
        (ValueError, "must have the same key", lambda: x.__iadd__(pruned)),
        (ValueError, "cannot be mixed", lambda: ME.cat(field, field.sparse())),
        (ValueError, "is negative", x.dense),
        (
            ValueError,
            "must be at least",
            lambda: x.dense(torch.Size([2, 2, 1, 1, 1]), torch.IntTensor([-2] * 3)),
        ),
        (ValueError, "multiple of the tensor stride", lambda: random_tensor(stride=2).dense(None, [-5] * 3)),
        (ValueError, "mask must have shape", lambda: ME.MinkowskiPruning()(x, torch.ones(3).bool())),
        (ValueError, "got none for 1", lambda: ME.MinkowskiBroadcast()(x, ME.MinkowskiGlobalPooling()(few))),
        (ValueError, "one row for each cloud", lambda: ME.MinkowskiBroadcast()(x, x)),
        (TypeError, "must be a SparseTensor or a TensorField", lambda: ME.MinkowskiReLU()(features)),
    ]:
        with pytest.raises(error, match=message):
            call()
