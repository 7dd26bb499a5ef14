import math

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from points_kernels import estimate_normals
from support import oracles
from support.clouds import KINDS, assert_equal, batch_of


def assert_fits_best(normals, xyz, k):
    """By the spread along each normal, since a lattice's neighbourhoods often have no one best plane."""
    for normal, rows in zip(normals.cpu().double().numpy(), oracles.search(xyz, xyz, k)[0], strict=True):
        if rows[0] < 0:
            assert not normal.any()
            continue
        covariance = np.cov(xyz[rows[rows >= 0]].double().numpy().T)
        least, _, greatest = np.linalg.eigvalsh(covariance)
        assert np.linalg.norm(normal) == pytest.approx(1)
        assert normal @ covariance @ normal == pytest.approx(least, abs=1e-6 * greatest)


@pytest.mark.parametrize("kind", ["random", "lattice", "non-finite", "georeferenced", "outlier"])
def test_matches_numpy(device, kind):
    xyz = KINDS[kind](300)
    kept = xyz.isfinite().all(1) & (xyz.abs().amax(1) != 1e6)  # from so far out, the rest are one line
    normals = estimate_normals(xyz.to(device), 9).cpu()
    assert_fits_best(normals[kept], xyz[kept], 9)
    assert not normals[~xyz.isfinite().all(1)].any()
    assert (normals.gather(1, normals.abs().argmax(1, keepdim=True)) >= 0).all()


@pytest.mark.parametrize(
    ("dtype", "spacing"), [(torch.float64, 2**-10), (torch.float32, 1), (torch.int32, 1)]
)
def test_an_exact_plane_at_map_coordinates(device, dtype, spacing):
    steps = torch.cartesian_prod(torch.arange(12.0), torch.arange(12.0)).double() * spacing
    xyz = steps @ torch.tensor([[1.0, 0, 2], [0, 1, -3]]).double() + torch.tensor([7e5, 6.26e6, 100])
    normals = estimate_normals(xyz.to(device, dtype), viewpoint=(7e5, 6.26e6, 1000))
    expected = normalize(torch.tensor([[-2, 3, 1]], dtype=normals.dtype)).expand(144, 3)
    torch.testing.assert_close(normals.cpu(), expected, rtol=0, atol=8 * torch.finfo(normals.dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shift", [0, 1000])
def test_zeros_where_there_is_no_plane(device, dtype, shift):
    line = torch.linspace(-1, 1, 201).double()[:, None] * torch.tensor([0.3, -0.7, 0.11]).double()
    for xyz in line, line[:2], line[:1].expand(20, 3), line * math.nan, line[:0]:
        xyz = (xyz + shift).to(dtype)
        assert_equal(estimate_normals(xyz.to(device)), torch.zeros_like(xyz))


def test_each_cloud_faces_its_own_viewpoint(device):
    spheres = normalize(torch.randn(2, 400, 3), dim=2)
    centres = torch.tensor([[0.0, 0, 0], [0.5, 0, 0]])
    xyz = (spheres + centres[:, None]).to(device)
    dense = estimate_normals(xyz, 8, viewpoint=centres.to(device))
    assert ((dense.cpu() * spheres).sum(2) < -0.95).all()
    batch, views = batch_of([400, 0, 400]).to(device), centres[[0, 0, 1]].to(device)
    assert_equal(
        estimate_normals(xyz.flatten(0, 1), 8, batch=batch, viewpoint=views), dense.flatten(0, 1).cpu()
    )


XYZ, IDS = torch.rand(6, 3), batch_of([3, 3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: estimate_normals(XYZ, 2), "k must be .* got 2"),
        (lambda: estimate_normals(XYZ[:, :2]), "xyz must have shape"),
        (lambda: estimate_normals(XYZ, viewpoint=(0, 0)), "viewpoint must have 3 entries"),
        (lambda: estimate_normals(XYZ, viewpoint=XYZ), "viewpoint must have shape"),
        (lambda: estimate_normals(XYZ, viewpoint=XYZ[0] * math.nan), "viewpoint must be finite"),
        (
            lambda: estimate_normals(XYZ, batch=IDS, viewpoint=XYZ[:1]),
            "viewpoint must have a row for each id",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=f"estimate_normals: {message}"):
        call()
