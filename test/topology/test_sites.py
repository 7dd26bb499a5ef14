"""Derived sites and kernel maps, against sets of tuples."""

import itertools

import pytest
import torch

from points_kernels import sparse
from points_kernels.ops.conv import sparse_conv
from points_kernels.topology.kernel import ONES, BoxKernel, OffsetKernel
from points_kernels.topology.sites import Sites
from support.clouds import voxel_coords

CROSS = ((-1, 0, 0), (0, -1, 0), (0, 0, -1), (0, 0, 0), (0, 0, 1), (0, 1, 0), (1, 0, 0))
SCATTERED = ((2, 0, -1), (0, 0, 0), (-3, 1, 1), (0, 1, 0))
CUBE = BoxKernel((3, 3, 3), ONES, ONES, ONES)
KERNELS = {
    "cross": OffsetKernel(CROSS),
    "shuffled cross": OffsetKernel(CROSS[3:] + CROSS[:3]),
    "scattered": OffsetKernel(SCATTERED),
    "strided": OffsetKernel(SCATTERED, (2, 1, 3)),
    "partition": BoxKernel((2, 2, 2), (2, 2, 2), (0, 0, 0), ONES),
}
each_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


def tuples(coords):
    return [tuple(site) for site in coords.tolist()]


def under(kernel, coarse):
    """The fine site under each tap."""
    cloud, *site = coarse
    return [
        (cloud, *(c * step + shift for c, step, shift in zip(site, kernel.stride, offset, strict=True)))
        for offset in kernel.offsets("cpu").tolist()
    ]


@each_kernel
def test_expanded_sites_are_all_that_the_kernel_reaches(device, kernel):
    coords = voxel_coords(40)
    sites, present = Sites.copy_of(coords, device), set(tuples(coords))
    low, high = int(coords.min()) - 4, int(coords.max()) + 5
    candidates = itertools.product(coords[:, 0].unique().tolist(), *[range(low, high)] * 3)
    reaching = [site for site in candidates if present.intersection(under(kernel, site))]
    assert tuples(sites.expanded(kernel).coords) == reaching
    reached = {fine for site in present for fine in under(kernel, site)}
    assert tuples(sites.expanded(kernel, transposed=True).coords) == sorted(reached)


@each_kernel
def test_convolution_over_any_offsets(device, kernel):
    coords = voxel_coords(60, 4)
    sites = Sites.copy_of(coords, device)
    target = sites if kernel.stride == ONES else sites.expanded(kernel)
    feats = torch.randn(60, 3, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(kernel.taps(), 3, 2, dtype=torch.float64, requires_grad=True)
    row_at = {site: row for row, site in enumerate(tuples(coords))}
    table = torch.tensor([[row_at.get(fine, 60) for fine in under(kernel, s)] for s in tuples(target.coords)])
    expected = torch.einsum("ntc,tco->no", torch.cat([feats, feats.new_zeros(1, 3)])[table], weight)

    actual = sparse_conv(feats.to(device), weight.to(device), None, sites.kernel_map(target, kernel), 1).cpu()
    torch.testing.assert_close(actual, expected)
    grads = [torch.autograd.grad(out.square().sum(), (feats, weight)) for out in (actual, expected)]
    torch.testing.assert_close(*grads)


def test_cropping_keeps_the_distinct_sites_between_two_corners(device):
    coords = voxel_coords(80).repeat(2, 1)
    sites = Sites.copy_of(coords, device)
    inside = {site for site in tuples(coords) if min(site[1:]) >= 0 and site[3] < 2}
    assert tuples(sites.cropped((0, 0, 0), (99, 99, 2)).coords) == sorted(inside)
    assert sites.cropped((0, 0, 0), None) is sites.cropped((0, 0, 0), None)
    assert sites.cropped(None, None) is sites.downsampled(ONES)


def test_tensors_on_the_same_sites_share_one_map():
    sites = Sites.copy_of(voxel_coords(30))
    first = sites.kernel_map(sites, CUBE)
    x = sparse.SparseTensor(torch.ones(30, 1), sites)
    sparse.MaxPool3d(3, 1)(sparse.Conv3d(1, 1, 3)(x))
    assert [pairs.sources for pairs in sites._maps_onto_itself.values()] == [first.sources]
    assert sites.kernel_map(sites, CUBE, planned=False).plan is None


def test_first_occurrences_keep_the_order_of_the_rows(device):
    coords = torch.tensor([[1, 0, 0, 0], [0, 5, 0, 0], [1, 0, 0, 0], [0, -1, 0, 0], [0, 5, 0, 0]]).to(device)
    firsts, places = Sites.copy_of(coords).first_occurrences()
    assert (firsts.tolist(), places.tolist()) == ([0, 1, 3], [0, 1, 0, 2, 1])


def test_rows_under_a_kernel_on_scaled_sites(device):
    sites = Sites.copy_of(torch.tensor([[0, 2, 0, 0], [0, 1, 0, 0]]).to(device))
    target = Sites.copy_of(torch.tensor([[0, 6, 0, 0], [1, 3, 0, 0], [0, 3, 0, 0], [0, 6, 0, 0]]).to(device))
    assert sites.scaled((3, 1, 1)) is sites.scaled((3, 1, 1))
    table = sites.scaled((3, 1, 1)).rows_under(target, OffsetKernel(((0, 0, 0), (3, 0, 0))))
    assert table.tolist() == [[0, -1], [-1, -1], [1, 0], [0, -1]]
