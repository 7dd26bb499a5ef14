"""`mmcv._ext`'s point ops and loss, against plain torch, called as mmcv's wrappers call them."""

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close

from points_kernels.compat import mmcv as ext
from support.clouds import assert_equal, batch_of
from support.out_calls import called, counts_of, ints


def dist2_between(centres, points):
    return (centres[..., None, :] - points[..., None, :, :]).square().sum(-1)


def farthest_picks(dist, count):
    picks = [0]
    while len(picks) < count:
        nearest = dist[picks].amin(0).tolist()
        picks.append(nearest.index(max(nearest)))
    return picks


@pytest.mark.parametrize("count", [1, 9, 25])
def test_sampling(device, count):
    xyz, sizes = torch.rand(2, 20, 3), {"b": 2, "n": 20, "m": count}
    for sample, given, dist in (
        (ext.furthest_point_sampling_forward, xyz, dist2_between(xyz, xyz)),
        (ext.furthest_point_sampling_with_dist_forward, *[torch.randint(9, (2, 20, 20)).float()] * 2),
    ):
        picks = called(device, sample, given, torch.full((2, 20), 1e10), ints(2, count, fill=7), **sizes)[2]
        assert picks.tolist() == [farthest_picks(matrix, count) for matrix in dist]


@pytest.mark.parametrize("inner", [0, 2])
def test_ball_query(device, inner):
    xyz, centres = torch.randint(5, (2, 30, 3)).float(), torch.randint(8, (2, 12, 3)).float()
    centres[:, 0] = xyz[:, 1]
    sizes = {"b": 2, "n": 30, "m": 12, "min_radius": inner, "max_radius": 3, "nsample": 5}
    out = called(device, ext.ball_query_forward, centres, xyz, ints(2, 12, 5), **sizes)[2]
    dist2 = dist2_between(centres, xyz).flatten(0, 1)
    inside = (dist2 == 0) | ((dist2 >= inner**2) & (dist2 < 9))
    for ball, row in zip(out.flatten(0, 1), inside, strict=True):
        hits = row.nonzero()[:, 0].tolist() or [0]
        assert ball.tolist() == (hits + hits[:1] * 5)[:5]
    assert inside.sum(1).min() == 0 and inside.sum(1).max() > 5


def test_stack_ball_query(device):
    xyz, centres = torch.randint(4, (50, 3)).float(), torch.randint(6, (12, 3)).float()
    arguments = centres, counts_of(5, 7), xyz, counts_of(20, 30), ints(12, 4)
    out = called(device, ext.stack_ball_query_forward, *arguments, max_radius=2, nsample=4)[4]
    for ball, centre, cloud in zip(out, centres, batch_of([5, 7]), strict=True):
        hits = (dist2_between(centre[None], xyz.split([20, 30])[cloud])[0] < 4).nonzero()[:, 0].tolist()
        assert ball.tolist() == ((hits + hits[:1] * 4)[:4] if hits else [-1, 0, 0, 0])


@pytest.mark.parametrize("width", [3, 4, 9])
def test_searches_read_three_numbers_at_a_time_whatever_the_width(device, width):
    xyz, centres = torch.rand(2, 6, width), torch.rand(2, 5, width)
    read = [torch.as_strided(t, (2, t.shape[1], 3), (3 * t.shape[1], 3, 1)) for t in (centres, xyz)]
    expected, order = dist2_between(*read).sort()
    blank = ints(2, 5, 8, fill=7), torch.zeros(2, 5, 8)
    idx, dist2 = called(device, ext.knn_forward, xyz, centres, *blank, b=2, n=6, m=5, nsample=8)[2:]
    assert_close([idx[..., :6], dist2[..., :6]], [order.int(), expected])
    assert (idx[..., 6:] == 0).all() and (dist2[..., 6:] == 1e10).all()
    found = called(
        device, ext.three_nn_forward, centres, xyz, torch.zeros(2, 5, 3), ints(2, 5, 3), b=2, n=5, m=6
    )
    assert_close(found[2:], [expected[..., :3], order[..., :3].int()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_gathering_grouping_and_interpolation(device, dtype):
    features = torch.randint(9, (2, 4, 6)).double().requires_grad_()  # every sum is exact
    idx, weight = torch.randint(6, (2, 5, 3), dtype=torch.int32), torch.randint(4, (2, 5, 3)) / 4
    grouped = torch.stack([cloud[:, rows] for cloud, rows in zip(features, idx, strict=True)])
    for name, expected, operands, sizes in (
        ("gather_points", grouped[..., 0], [idx[..., 0]], {"n": 6, "npoints": 5}),
        ("group_points", grouped, [idx], {"n": 6, "npoints": 5, "nsample": 3}),
        ("three_interpolate", (grouped * weight[:, None]).sum(3), [idx, weight.to(dtype)], {"m": 6, "n": 5}),
    ):
        grad = torch.randint_like(expected, 5)
        [expected_grad] = torch.autograd.grad(expected, features, grad, retain_graph=True)
        for call, given, wanted in (("forward", features, expected), ("backward", grad, expected_grad)):
            arguments = given.detach().to(dtype), *operands, torch.zeros_like(wanted, dtype=dtype)
            out = called(device, getattr(ext, f"{name}_{call}"), *arguments, b=2, c=4, **sizes)[-1]
            assert_equal(out, wanted.to(dtype))


def test_stack_grouping_gives_zeros_past_a_clouds_end(device):
    features, idx = torch.rand(9, 2, requires_grad=True), torch.randint(7, (6, 3), dtype=torch.int32)
    clouds, groups, sizes = counts_of(4, 5), counts_of(2, 4), {"b": 2, "c": 2, "m": 6, "nsample": 3}
    padded = [torch.cat([cloud, torch.zeros(3, 2)]) for cloud in features.split([4, 5])]
    expected = torch.cat([padded[0][idx[:2]], padded[1][idx[2:]]]).mT
    arguments = features.detach(), clouds, idx, groups, torch.zeros(6, 2, 3)
    assert_equal(called(device, ext.stack_group_points_forward, *arguments, **sizes)[-1], expected)
    grad = torch.rand(6, 2, 3)
    sums = called(
        device, ext.stack_group_points_backward, grad, idx, groups, clouds, torch.zeros(9, 2), n=9, **sizes
    )
    assert_close(sums[-1], torch.autograd.grad(expected, features, grad)[0])
    assert (expected == 0).any()


def test_assigning_scores(device):
    inputs = [
        torch.randn(shape).double().requires_grad_() for shape in ((2, 6, 3, 4), (2, 6, 3, 4), (2, 5, 7, 3))
    ]
    (points, centers, scores), idx = inputs, torch.randint(-1, 7, (2, 5, 7))
    idx[..., 0].clamp_(0, 5)
    clouds, valid = torch.arange(2)[:, None, None], (idx >= 0) & (idx < 6)
    differences = points[clouds, idx.clamp(0, 5)] - centers[clouds, idx[..., :1]]
    expected = torch.einsum("bnkmo,bnkm,bnk->bonk", differences, scores, valid.double())
    sizes = {"B": 2, "N0": 6, "N1": 5, "M": 3, "K": 7, "O": 4, "aggregate": 0}
    out = called(device, ext.assign_score_withk_forward, *inputs, idx, torch.zeros_like(expected), **sizes)[
        -1
    ]
    assert_close(out, expected)
    grad = torch.randn_like(expected)
    arguments = grad, *inputs, idx, *map(torch.zeros_like, inputs)
    grads = called(device, ext.assign_score_withk_backward, *arguments, **sizes)[-3:]
    assert_close(grads, torch.autograd.grad(expected, inputs, grad))


@pytest.mark.parametrize("weighted", [False, True])
def test_focal_loss(device, weighted):
    logits = (3 * torch.randn(20, 4)).double().requires_grad_()
    target = torch.randint(4, (20,)) if weighted else torch.arange(20) % 6 - 1  # -1 and 4 are the background
    weight, truth = torch.rand(4 * weighted).double(), (target[:, None] == torch.arange(4)).double()
    entropy = binary_cross_entropy_with_logits(logits, truth, reduction="none")
    expected = (0.75 - 0.5 * truth) * (truth - logits.sigmoid()).abs() ** 1.5 * entropy
    expected = expected * weight[target, None] if weighted else expected
    arguments, options = (logits, target, weight, torch.zeros_like(logits)), {"gamma": 1.5, "alpha": 0.25}
    assert_close(called(device, ext.sigmoid_focal_loss_forward, *arguments, **options)[3], expected)
    slopes = called(device, ext.sigmoid_focal_loss_backward, *arguments, **options)[3]
    assert_close(slopes, torch.autograd.grad(expected.sum(), logits)[0])


def test_focal_loss_stays_finite_for_sure_mistakes():
    arguments = torch.tensor([[-200.0, 200]]).half(), torch.tensor([0]), torch.empty(0), torch.zeros(1, 2)
    loss = called("cpu", ext.sigmoid_focal_loss_forward, *arguments, gamma=2, alpha=0.5)[3]
    assert_close(loss, torch.full((1, 2), 87.33654 / 2))  # the logarithm of the least normal float32
    assert called("cpu", ext.sigmoid_focal_loss_backward, *arguments, gamma=2, alpha=0.5)[3].tolist() == [
        [-0.5, 0.5]
    ]


def test_errors_name_their_cause():
    with pytest.raises(
        NotImplementedError, match=r"mmcv\._ext\.roi_align_forward is left out.*compiled mmcv"
    ):
        ext.roi_align_forward(torch.zeros(1), aligned=True)
    assert not hasattr(ext, "__wrapped__") and isinstance(ext.get_compiling_cuda_version(), str)
    flat = torch.rand(1, 4, 2)
    with pytest.raises(ValueError, match="knn_forward: xyz must have at least 3 columns, got 2"):
        ext.knn_forward(flat, flat, ints(1, 4, 1), torch.zeros(1, 4, 1), b=1, n=4, m=4, nsample=1)
    with pytest.raises(ValueError, match="with a weight, each target must be a class, got 2"):
        ext.sigmoid_focal_loss_forward(
            flat[0], torch.full((4,), 2), torch.ones(2), flat[0], gamma=2, alpha=0.5
        )
