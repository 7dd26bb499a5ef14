import pytest
import torch
from torch.testing import assert_close

from points_kernels.compat.pointops import compiled
from support.clouds import batch_of


def test_sampling(device):
    xyz = torch.tensor([0.0, 1, 9, 4, 5, 7, 2], device=device)[:, None].expand(-1, 3)
    offsets, idx = torch.tensor([[4, 7], [3, 5]], device=device).int(), torch.zeros(5, device=device).int()
    compiled.furthestsampling_cuda(2, torch.tensor(4), xyz, *offsets, torch.full((7,), 1e10), idx)
    assert idx.tolist() == [0, 2, 3, 4, 6]


def test_a_small_cloud_pads_its_neighbours_with_its_first_row(device):
    xyz, centres = torch.rand(12, 3), torch.rand(5, 3)
    apart = batch_of([3, 2])[:, None] != batch_of([10, 2])
    dist2, idx = (centres[:, None] - xyz).square().sum(2).masked_fill(apart, 1e10).topk(4, largest=False)
    idx[3:, 2:] = 10
    outs = torch.zeros(5, 4, device=device).int(), torch.zeros(5, 4, device=device)
    offsets = torch.tensor([[10, 12], [3, 5]], device=device).int()
    compiled.knnquery_cuda(5, 4, xyz.to(device), centres.to(device), *offsets, *outs)
    assert_close(outs, (idx.int(), dist2), check_device=False)


def test_a_ball_repeats_its_first_point_and_an_empty_one_holds_row_0(device):
    xyz, centres = (
        torch.tensor(along, device=device)[:, None] * torch.eye(3, device=device)[0]
        for along in ([9.0, 1.5, 1, 0.5, 1.2, 2, 1, 0.8], [1.0, 1, 9])
    )
    offsets = torch.tensor([[5, 8], [1, 3]], device=device).int()
    idx = torch.zeros(3, 3, device=device).int()
    compiled.ballquery_cuda(3, 1.0, 3, xyz, centres, *offsets, idx)
    assert idx.tolist() == [[1, 2, 3], [6, 7, 6], [0, 0, 0]]


@pytest.mark.parametrize("name", ["grouping", "interpolation", "subtraction", "aggregation"])
def test_features_and_their_gradients(device, name):
    shapes = (6, 4), (6, 4), (6, 3, 4), (6, 3, 2)
    a, b, position, shared = (torch.rand(shape, device=device, requires_grad=True) for shape in shapes)
    idx, weight = torch.randint(6, (6, 3), device=device).int(), torch.rand(6, 3, device=device)
    # The result, the sizes, the forward call's tensors, and those that get a gradient.
    expected, sizes, inputs, leaves = {
        "grouping": (a[idx], (6, 3, 4), (a, idx), [a]),
        "interpolation": ((a[idx] * weight[..., None]).sum(1), (6, 4, 3), (a, idx, weight), [a]),
        "subtraction": (a[:, None] - b[idx], (6, 3, 4), (a, b, idx), [a, b]),
        "aggregation": (
            ((a[idx] + position) * shared.repeat(1, 1, 2)).sum(1),
            (6, 3, 4, 2),
            (a, position, shared, idx),
            [a, position, shared],
        ),
    }[name]
    out, grad, grads = (
        torch.zeros_like(expected),
        torch.randn_like(expected),
        [*map(torch.zeros_like, leaves)],
    )
    given = {"subtraction": (idx, grad), "aggregation": (*inputs, grad)}.get(name, (grad, *inputs[1:]))
    with torch.no_grad():
        getattr(compiled, f"{name}_forward_cuda")(*sizes, *inputs, out)
        getattr(compiled, f"{name}_backward_cuda")(*sizes, *given, *grads)
    assert_close([out, *grads], [expected, *torch.autograd.grad(expected, leaves, grad)])
