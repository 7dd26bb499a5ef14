"""Points near the origin are points like any other, and not padding."""

import torch

import points_kernels as pk
from support.clouds import assert_equal


def test_sampling_treats_the_origin_like_anywhere_else(device):
    cloud = (torch.randint(-64, 64, (300, 3)) / 2**12).to(device)  # shifts without rounding
    assert_equal(pk.furthest_point_sample(cloud, 40), pk.furthest_point_sample(cloud + 8, 40).cpu())
