import pytest
import torch
from torch.nn.functional import cross_entropy

from points_kernels.models import PointNet2Segmenter

SMALL = {"npoints": (48, 8), "radii": (0.2, 0.5), "channels": (16, 16), "nsample": 8}


@pytest.mark.parametrize("autocast", [False, True])
def test_learns_a_label_that_only_neighbours_reveal(autocast):
    labels = torch.arange(2).repeat(4, 100)
    xyz = torch.rand(4, 200, 3)  # a floor, and a wall at a distance
    xyz = torch.where(
        labels[..., None] == 0, xyz * torch.tensor([1, 1, 0]), xyz * torch.tensor([0, 1, 1]) + 2
    )
    model = PointNet2Segmenter(0, 2, **SMALL)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(30):
        optimiser.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            logits = model(xyz)
        cross_entropy(logits.float(), labels).backward()
        optimiser.step()
    assert logits.dtype == (torch.bfloat16 if autocast else torch.float32)
    assert (logits.argmax(1) == labels).float().mean() > 0.98
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in model.parameters())


def test_a_cloud_does_not_depend_on_its_batch_mates(device):
    xyz, features = torch.rand(2, 70, 3).to(device), torch.randn(2, 3, 70).to(device)
    model = PointNet2Segmenter(3, 4, **SMALL).eval().to(device)
    torch.testing.assert_close(model(xyz[1:], features[1:]), model(xyz, features)[1:])


@pytest.mark.parametrize(("clouds", "points"), [(0, 60), (2, 0)])
def test_trains_on_nothing(device, clouds, points):
    model = PointNet2Segmenter(0, 4, **SMALL).to(device)
    logits = model(torch.rand(clouds, points, 3).to(device))
    logits.sum().backward()
    assert logits.shape == (clouds, 4, points)
    assert not any(p.grad.any() for p in model.parameters())


def test_too_few_points_names_both_counts():
    with pytest.raises(ValueError, match=r"furthest_point_sample: (?=.*\b1024\b)(?=.*\b32\b)"):
        PointNet2Segmenter(0, 4)(torch.rand(2, 32, 3))
