import pytest
import torch

from points_kernels.io._street import CAR, CLASSES, ROAD, SENSOR, street_scene


@pytest.fixture(scope="module")
def street():
    return street_scene()


def test_a_sweep_has_the_size_and_types_of_a_real_one(street):
    xyz, intensity, labels = street
    assert 110_000 < len(xyz) < 125_000
    assert (xyz.shape, intensity.shape) == ((len(labels), 3), labels.shape)
    assert (xyz.dtype, intensity.dtype, labels.dtype) == (torch.float32, torch.float32, torch.int64)
    assert xyz.isfinite().all()
    assert 0 <= intensity.min() < intensity.max() <= 1
    assert labels.unique().tolist() == list(range(len(CLASSES)))


def test_points_come_ring_after_ring(street):
    x, y, z = street.xyz.double().T
    drop = -torch.atan2(z, torch.hypot(x, y)).diff()
    new_ring = drop > 1e-3
    assert new_ring.sum() == 63
    assert drop[~new_ring].abs().max() < 1e-5
    assert (torch.atan2(y, x).diff()[~new_ring] > 0).all()


def test_the_road_is_flat_but_noisy_and_cars_stand_on_it(street):
    height = street.xyz[:, 2] + SENSOR[2]
    assert 0.005 < height[street.labels == ROAD].abs().max() < 0.05
    assert -0.05 < height[street.labels == CAR].min() < 0.1
    assert 1.3 < height[street.labels == CAR].max() < 1.7


def test_the_seed_decides_the_scene(street):
    assert torch.equal(street_scene(0).xyz, street.xyz)
    assert not torch.equal(street_scene(1).xyz[:1000], street.xyz[:1000])
