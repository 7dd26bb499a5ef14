import pytest
import torch
from torch.nn.functional import cross_entropy

from points_kernels.models import SparseUNet
from points_kernels.sparse import SparseTensor
from support.clouds import voxel_coords


@pytest.mark.parametrize("autocast", [False, True])
def test_learns_a_label_that_only_neighbours_reveal(autocast):
    coords = voxel_coords(600, 8)
    occupied = set(map(tuple, coords.tolist()))
    labels = torch.tensor([(b, x, y, z + 1) in occupied for b, x, y, z in coords.tolist()]).long()
    x, model = SparseTensor(torch.ones(600, 1), coords), SparseUNet(1, 2, channels=(8, 16))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(30):
        optimiser.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            logits = model(x)
        cross_entropy(logits.float(), labels).backward()
        optimiser.step()
    assert logits.dtype == (torch.bfloat16 if autocast else torch.float32)
    assert (logits.argmax(1) == labels).float().mean() > 0.98
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in model.parameters())


def test_a_cloud_does_not_depend_on_row_order_or_batch_mates():
    coords, feats, model = voxel_coords(500, 12), torch.randn(500, 3), SparseUNet(3, 4, blocks=2).eval()
    alone = (coords[:, 0] == 1).nonzero().flatten().flip(0)
    torch.testing.assert_close(
        model(SparseTensor(feats[alone], coords[alone])), model(SparseTensor(feats, coords))[alone]
    )


@pytest.mark.parametrize("rows", [0, 1])
def test_trains_on_almost_nothing(rows):
    model = SparseUNet(3, 4, channels=(4, 8, 8))
    logits = model(SparseTensor(torch.randn(rows, 3), voxel_coords(rows)))
    logits.sum().backward()
    assert logits.shape == (rows, 4)
    assert all(p.grad.isfinite().all() for p in model.parameters())
