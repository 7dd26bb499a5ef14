"""Searches with no support, very many neighbours, a single slot or a full ball."""

import math

import pytest
import torch
from torch.nn import functional

import points_kernels as pk
from support import oracles
from support.clouds import assert_equal


def test_balls_in_an_empty_support_are_empty(device):
    for found in pk.ball_query(0.8, 16, torch.rand(0, 3).to(device), torch.rand(2000, 3).to(device)):
        assert found.shape == (2000, 16) and (found == -1).all()


@pytest.mark.parametrize("sort", [False, True])
def test_a_full_ball_favours_no_quadrant(device, sort):
    x, y = functional.pad(torch.rand(512, 2), (0, 1)), torch.tensor([[0.5, 0.5, 0]])
    idx = pk.ball_query(0.5, 128, x.to(device), y.to(device), sort=sort).idx
    assert_equal(idx, oracles.search(x, y, 128, 0.5, sort)[0])


def test_more_than_a_hundred_neighbours(device):
    x, y = torch.rand(2048, 3), torch.rand(512, 3)
    assert_equal(pk.knn(x.to(device), y.to(device), 101).idx, oracles.search(x, y, 101)[0])


@pytest.mark.parametrize("radius", [100, math.inf])
def test_one_slot_holds_one_neighbour(device, radius):
    corners = torch.ones(2, 2, 1).nonzero().to(device)
    assert pk.ball_query(radius, 1, corners, corners).idx.tolist() == [[0]] * 4
