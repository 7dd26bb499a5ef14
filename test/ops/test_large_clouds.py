"""The ways that the CPU takes only when a cloud outgrows its cache, or very many rows share a point."""

import pytest
import torch
from torch.nn.functional import pad

from points_kernels import furthest_point_sample, grouping_operation, three_interpolate, voxelize
from support import oracles
from support.clouds import KINDS, assert_equal

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.usefixtures("two_threads")]
LAYOUTS = pytest.mark.parametrize("dense", [True, False], ids=["dense", "packed"])


@pytest.mark.parametrize("kind", ["random", "lattice", "coincident", "non-finite", "georeferenced"])
def test_sampling_in_rounds_matches_brute_force(kind):
    xyz = KINDS[kind](200_001 if kind == "georeferenced" else 500_001)
    assert_equal(furthest_point_sample(xyz, 12, start=5), oracles.furthest_point_sample(xyz, 12, 5))


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_sampling_in_rounds_matches_sampling_in_four_dimensions(kind):
    """An axis of zeros changes no distance, and is sampled by other code."""
    xyz = KINDS[kind](500_001)
    assert_equal(furthest_point_sample(xyz, 5000), furthest_point_sample(pad(xyz, (0, 1)), 5000))


def test_sampling_in_rounds_goes_from_a_sparse_halo_on_to_its_dense_core():
    xyz = KINDS["random"](400_001)
    xyz[-2000:] *= 1000
    assert_equal(furthest_point_sample(xyz, 2500), furthest_point_sample(pad(xyz, (0, 1)), 2500))


@pytest.mark.parametrize("kind", ["random", "coincident", "outlier"])
def test_voxels_are_sorted_however_unevenly_they_fill_their_box(kind):
    xyz = KINDS[kind](150_000).double()
    cells, voxels = (xyz * 64).floor().long(), voxelize(xyz, 1 / 64)
    rows = torch.arange(len(xyz))
    for column in cells.T.flip(0):
        rows = rows[column[rows].argsort(stable=True)]
    starts = pad((cells[rows].diff(dim=0) != 0).any(1), (1, 0), value=True)
    assert_equal(voxels.first, rows[starts])
    assert_equal(voxels.coords[voxels.inverse, 1:].long(), cells)


def test_dense_grouping_of_many_channels_keeps_every_bit():
    features = torch.randint(-(2**31), 2**31, (2, 37, 50), dtype=torch.int32)
    features[:, :, 0] = 0x7F800001  # as a float, a signalling NaN
    idx = torch.randint(-1, 50, (2, 61, 5))
    assert_equal(grouping_operation(features, idx), oracles.group(features, idx))


@LAYOUTS
@pytest.mark.parametrize("weighted", [False, True], ids=["grouping", "interpolation"])
def test_a_gradient_that_a_million_rows_share_does_not_drift(dense, weighted):
    """One running sum would be off by a percent."""
    counts, terms = torch.tensor([1_000_000, 0, 1024, 1025, 1]), torch.tensor([0.1, -1 / 3])
    idx = torch.repeat_interleave(counts)[torch.randperm(int(counts.sum()))].view(-1, 2)
    features = torch.zeros(5, 2, requires_grad=True)
    given, idx = (features.T[None], idx[None]) if dense else (features, idx)
    out = three_interpolate(given, idx, torch.ones(idx.shape)) if weighted else grouping_operation(given, idx)
    (out.movedim(1 if dense else -1, -1) * terms).sum().backward()
    torch.testing.assert_close(features.grad, counts[:, None] * terms, rtol=3e-5, atol=0)
