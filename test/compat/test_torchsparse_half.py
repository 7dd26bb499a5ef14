"""Half-precision features through the torchsparse layers' float32 parameters."""

import pytest
import torch
from torch import nn

from compat.dialects import both_dialects, random_tensor
from points_kernels.compat import torchsparse_legacy as legacy
from support.training import assert_trains

HALVES = [torch.float16, torch.bfloat16]


@both_dialects
@pytest.mark.parametrize("autocast", [False, True], ids=["cast", "autocast"])
@pytest.mark.parametrize("half", HALVES, ids=str)
def test_half_features_train_float32_layers(device, ts, half, autocast):
    model = nn.Sequential(
        ts.nn.Conv3d(3, 4, 3),
        ts.nn.BatchNorm(4),
        ts.nn.Conv3d(4, 4, 3, transposed=True),
        ts.nn.Conv3d(4, 2, 1, bias=True),
    ).to(device)
    x = random_tensor(ts, 60, dtype=torch.float32 if autocast else half, device=device)
    x.F.requires_grad_()

    def loss():
        with torch.autocast(device.type, half, enabled=autocast):
            out = model(x).F
        assert out.dtype == half
        return (out.float() - 1).square().mean()

    assert_trains(model, loss)
    assert x.F.grad.dtype == x.F.dtype


@pytest.mark.parametrize("size", [1, 3])
def test_half_weight_gradients_accumulate_in_float32(device, size):
    x, layer = random_tensor(legacy, 100, 1), legacy.nn.Conv3d(1, 1, size, transposed=True).to(device)
    x.F = torch.full((100, 1), 1000.0).half()
    layer(x.to(device)).F.sum().backward()
    assert layer.kernel.grad.flatten()[size**3 // 2] == 100_000  # past float16's largest
