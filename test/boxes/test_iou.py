import math

import pytest
import torch
from torch.testing import assert_close

from points_kernels import boxes
from support import box_oracles
from support.box_oracles import BOX_KINDS, random_boxes
from support.clouds import FLOATS, assert_equal
from support.strategies import for_all, sizes

both_measures = pytest.mark.parametrize("iou", [boxes.iou_bev, boxes.iou_3d])
FAR = torch.tensor([731.3, -412.7, 55, 0, 0, 0, 0], dtype=torch.float64)


def assert_matches_shapely(a, b, put):
    for iou in (boxes.iou_bev, boxes.iou_3d):
        expected, actual = box_oracles.overlap(a, b, iou.__name__), iou(put(a), put(b)).cpu()
        assert actual.dtype == torch.promote_types(a.dtype, torch.float32)
        assert_close(actual.double(), expected, rtol=0, atol=1e-9 if a.dtype == torch.float64 else 1e-7)
        assert ((actual >= 0) & (actual <= 1)).all()
        rows = min(len(a), len(b))
        assert_equal(iou(put(a[:rows]), put(b[:rows]), aligned=True), actual.diagonal())


@pytest.mark.parametrize("kind", BOX_KINDS)
def test_hard_cases_near_and_far(device, kind):
    scene = BOX_KINDS[kind](30)
    for placed in (scene, scene.float(), scene + FAR, (scene + FAR).float()):
        assert_matches_shapely(placed[:12], placed[10:], lambda t: t.to(device))


@for_all(30)
def test_drawn_cases(case):
    counts = case.draw(sizes(most=33)), case.draw(sizes(most=33))
    scene = BOX_KINDS[case.one_of(*BOX_KINDS)](sum(counts)) + case.one_of(0, 1) * FAR
    assert_matches_shapely(*scene.to(case.one_of(torch.float64, *FLOATS)).split(counts), case.put)


@both_measures
def test_equal_boxes_give_exactly_one_and_no_gradient(device, iou):
    a = torch.cat([random_boxes(40) + FAR, BOX_KINDS["thin"](20)]).to(device).requires_grad_()
    out = iou(a, a.detach(), aligned=True)
    assert (out == 1).all()
    for create_graph in (False, True):
        [grad] = torch.autograd.grad(out.sum(), a, retain_graph=True, create_graph=create_graph)
        assert grad.abs().max() < 1e-9


def test_boxes_that_are_apart_give_exactly_zero(device):
    a = random_boxes(50, spread=12.0)
    assert_equal(boxes.iou_bev(a.to(device), a.to(device)) == 0, box_oracles.overlap(a, a, "iou_bev") == 0)
    cube = torch.tensor([[0.0, 0, 0, 1, 1, 1, 0]], device=device)
    touching = cube + torch.eye(7, device=device)[:3]
    assert boxes.iou_3d(cube, touching).tolist() == [[0, 0, 0]]


def test_any_finite_heading_is_a_rotation(device):
    """Two boxes that are turned alike, however far, and are a quarter of their length apart."""
    headings = torch.tensor([0.3, -1e3, 1e9, 2.0**47, 2.0**48, -1e30, 1e308], dtype=torch.float64)
    a = torch.tensor([0.0, 0, 0, 4, 2, 1, 0], dtype=torch.float64).repeat(7, 1)
    a[:, 6] = headings
    angles = torch.tensor(
        [h if abs(h) < 2**48 else math.fmod(h, math.tau) for h in headings.tolist()], dtype=a.dtype
    )
    b = a.clone()
    b[:, 0], b[:, 1] = angles.cos(), angles.sin()
    actual = boxes.iou_bev(a.to(device), b.to(device), aligned=True).cpu()
    assert_close(actual, torch.full_like(actual, 0.6), rtol=0, atol=2e-15)


@both_measures
def test_dense_scenes_are_independent(device, iou):
    for rows in (3, 20):
        a, b = random_boxes(2, rows).to(device), random_boxes(2, rows).to(device)
        assert_equal(iou(a, b), torch.stack([iou(*pair) for pair in zip(a, b, strict=True)]).cpu())
        assert_equal(iou(a, b, aligned=True), iou(a, b).diagonal(dim1=1, dim2=2).cpu())


@both_measures
def test_gradients_match_finite_differences(device, iou):
    a, b = (random_boxes(count).to(device).requires_grad_() for count in (5, 40))
    assert (iou(a, b) > 0).sum() > 20
    assert torch.autograd.gradcheck(iou, (a, b), fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(iou, (a, b), fast_mode=True, check_fwd_over_rev=True)


@both_measures
@pytest.mark.parametrize("kind", ["random", "nested", "spoilt", "parallel"])
def test_the_gradient_kernel_agrees_with_the_formulas_for_higher_derivatives(device, iou, kind):
    scene = BOX_KINDS["lattice" if kind == "parallel" else kind](45)
    if kind == "parallel":  # so that faces coincide exactly
        scene[:, 6] = 0
    a, b = (part.to(device).requires_grad_() for part in scene.split([10, 35]))
    out = iou(a, b)
    weights = torch.randn_like(out)
    by_kernel = torch.autograd.grad(out, (a, b), weights, retain_graph=True)
    by_formulas = torch.autograd.grad(out, (a, b), weights, create_graph=True)
    assert_close(by_kernel, by_formulas)
    second = torch.autograd.grad(by_formulas[0].square().sum(), (a, b))
    assert all(grad.isfinite().all() for grad in second)
    assert not by_kernel[0][(out == 0).all(1)].any()


def test_it_serves_as_a_loss():
    target = random_boxes(20)
    guess = (target + 0.1 * torch.randn(20, 7)).requires_grad_()
    optimiser = torch.optim.SGD([guess], lr=0.05)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.98)
    for _ in range(200):
        optimiser.zero_grad()
        (1 - boxes.iou_3d(guess, target, aligned=True)).sum().backward()
        optimiser.step()
        schedule.step()
    assert boxes.iou_3d(guess, target, aligned=True).mean() > 0.98


def test_each_gradient_has_its_inputs_dtype():
    a, b = random_boxes(4).bfloat16().requires_grad_(), random_boxes(4).requires_grad_()
    boxes.iou_3d(a, b).sum().backward()
    assert (a.grad.dtype, b.grad.dtype) == (torch.bfloat16, torch.float64)


@both_measures
def test_errors_name_the_argument(iou):
    good = random_boxes(3)
    negative = good.index_fill(1, torch.tensor(4), -2)
    with pytest.raises(ValueError, match=rf"{iou.__name__}: a must have shape \[N, 7\].*got \[3, 5\]"):
        iou(good[:, :5], good)
    with pytest.raises(ValueError, match=r"b must have shape \[3, 7\], got \[2, 7\]"):
        iou(good, good[:2], aligned=True)
    with pytest.raises(ValueError, match="b must have no negative size, got -2"):
        iou(good, negative)
    with pytest.raises(ValueError, match="a must have no negative size"):
        iou(negative, good)
    with pytest.raises(TypeError, match="b must be a Tensor"):
        iou(good, good.numpy())
