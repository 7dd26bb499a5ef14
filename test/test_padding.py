"""Rows of zeros that pad a cloud cost about as much as distinct rows do, and never their number squared."""

import time

import pytest
import torch

import points_kernels as pk
from points_kernels import sparse

ROWS = 60_000

pytestmark = pytest.mark.filterwarnings("ignore:.*duplicate coordinates")


def voxels(points):
    coords = torch.nn.functional.pad(points * 1000, (1, 0)).int()
    return sparse.SparseTensor(torch.ones(len(points), 1, requires_grad=True), coords)


def down_and_up(points):
    layers = sparse.Conv3d(1, 1), sparse.Conv3d(1, 1, 2, 2), sparse.ConvTranspose3d(1, 1, 2, 2)
    sparse.Sequential(*layers, sparse.ConvTranspose3d(1, 1, 3))(voxels(points)).feats.sum().backward()


CALLS = {
    "convolution": down_and_up,
    "pooling": lambda p: sparse.MaxPool3d(3, 1)(voxels(p)).feats.sum().backward(),
    "devoxelize": lambda p: sparse.devoxelize(voxels(p), p, 0.001),
    "sampling": lambda p: pk.furthest_point_sample(p, ratio=1),
    "searches": lambda p: (
        pk.knn(p, p, 4),
        pk.ball_query(0.02, 4, p, p),
        pk.knn(*[p[:, [0, 1, 2, 0]]] * 2, 4),
    ),
    "nms": lambda p: pk.boxes.nms(torch.cat([p * 500, p, p[:, :1]], 1), p[:, 0], 0.5),
    "points_in_boxes": lambda p: pk.boxes.points_in_boxes(
        p * 500, torch.cat([p * 500, torch.ones_like(p), p[:, :1]], 1)[::10]
    ),
}


def cpu_seconds(call, points):
    start = time.process_time()
    call(points)
    return time.process_time() - start


@pytest.mark.parametrize("name", CALLS)
def test_half_a_cloud_of_padding(name):
    points = torch.rand(ROWS, 3)
    usual = cpu_seconds(CALLS[name], points)
    points[ROWS // 2 :] = 0
    assert cpu_seconds(CALLS[name], points) < 5 * usual + 0.2
