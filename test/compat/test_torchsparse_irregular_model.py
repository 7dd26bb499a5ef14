"""A model that uses the torchsparse layers in unusual ways, with right and wrong channel counts."""

import copy

import pytest
import torch
from torch import nn

from compat.dialects import both_dialects, random_tensor, written
from support.clouds import assert_equal, voxel_coords
from support.training import assert_trains


class Irregular(nn.Module):
    """Even and very large kernels, sums of unrelated tensors, and a gate on pooled features."""

    def __init__(self, ts, stem_channels=3, unet_channels=2, gate_channels=4):
        super().__init__()
        self.ts, conv = ts, ts.nn.Conv3d
        self.branches = nn.ModuleList(conv(stem_channels, 2, size) for size in (2, 3, 4, 5, 8, 12))
        self.unet = ts.backbones.SparseResUNet(2, [2], [2], in_channels=unet_channels)
        self.pool = ts.nn.GlobalAvgPool()
        self.gate = nn.Sequential(conv(gate_channels, 2, 1), ts.nn.LeakyReLU(), conv(2, 4, 1))

    def forward(self, feats, coords):
        total, *others = (branch(self.ts.SparseTensor(feats, coords.clone())) for branch in self.branches)
        for other in others:  # equal coordinates, unrelated caches
            total += other
        joined = self.ts.cat([self.unet(total)[-1], others[-1]])
        summary = copy.copy(joined)
        summary.F = self.pool(joined)
        joined.F = joined.F * self.gate(summary).F.sigmoid()
        return joined


@pytest.mark.full_if_emulated
@both_dialects
@pytest.mark.filterwarnings("ignore:.*duplicate coordinates")
@pytest.mark.parametrize(
    ("mistake", "expected", "got"),
    [("stem_channels", 4, 3), ("unet_channels", 4, 2), ("gate_channels", 3, 4)],
)
def test_wrong_channel_counts_raise_in_forward(device, ts, mistake, expected, got):
    x = random_tensor(ts, 6, side=2, device=device)
    with pytest.raises(ValueError, match=f"expects {expected} input channels, but the input has {got}"):
        Irregular(ts, **{mistake: expected}).to(device)(x.F, x.C)


@pytest.mark.full_if_emulated
@both_dialects
@pytest.mark.filterwarnings("ignore:.*duplicate coordinates")
def test_the_model_trains_on_duplicate_sites(device, ts):
    sites = voxel_coords(24, 4, clouds=1)
    coords, feats = written(ts, torch.cat([sites, sites[:6]])).to(device), torch.randn(30, 3).to(device)
    model = Irregular(ts).to(device)

    def loss():
        out = model(feats, coords)
        assert_equal(out.C, coords.cpu())
        assert_equal(out.F[24:, 2:], out.F[:6, 2:].cpu())  # a duplicate gets its site's value
        return (out.F - 1).square().mean()

    assert_trains(model, loss, steps=2)
