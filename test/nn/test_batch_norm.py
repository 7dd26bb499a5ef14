"""One process. `test_distributed.py` has several."""

import copy

import pytest
import torch
from torch import nn

from points_kernels import sparse
from points_kernels.nn import SyncBatchNorm, convert_sync_batchnorm
from support.clouds import FLOATS, assert_rounded


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layer_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("kind", "shape"),
    [(nn.BatchNorm1d, (40, 3)), (nn.BatchNorm1d, (1, 3, 30)), (nn.BatchNorm2d, (2, 3, 4, 5))],
)
def test_follows_torch_in_any_dtype(device, dtype, layer_dtype, kind, shape):
    reference = kind(3)
    nn.init.normal_(reference.weight), nn.init.normal_(reference.bias)
    layer = convert_sync_batchnorm(copy.deepcopy(reference)).to(device, layer_dtype)
    x = (torch.randn(shape) + 1).to(dtype).requires_grad_()
    exact = x.detach().double().requires_grad_()
    actual, expected = layer(x.to(device)).cpu(), reference.double()(exact)
    assert_rounded(actual, expected, dtype)
    grad = torch.randn_like(actual)
    actual.backward(grad), expected.backward(grad.double())
    assert_rounded(x.grad, exact.grad, dtype)
    torch.testing.assert_close(layer.cpu().float().state_dict(), reference.float().state_dict())


@pytest.mark.parametrize("rows", [0, 1])
def test_too_few_rows_use_the_running_statistics(device, rows):
    layer, x = SyncBatchNorm(3).to(device), torch.randn(rows, 3).to(device)
    layer(torch.randn(9, 3).to(device))
    before = copy.deepcopy(layer.state_dict())
    torch.testing.assert_close(layer(x), (x - layer.running_mean) / (layer.running_var + layer.eps).sqrt())
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_conversion_keeps_names_tensors_and_modes():
    class Special(nn.BatchNorm1d):
        def _to_sync_batchnorm(self, process_group):
            self.group = process_group
            return self

    shared = nn.BatchNorm3d(2, 0.5, None, affine=False).eval()
    model = nn.Sequential(shared, sparse.BatchNorm(2), nn.SyncBatchNorm(2), shared, Special(2))
    before = model.state_dict(keep_vars=True)
    assert convert_sync_batchnorm(model, "group") is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is tensor for name, tensor in before.items())
    norms = [model[0], model[1].norm, model[2], model[3]]
    assert {(type(norm), norm.process_group) for norm in norms} == {(SyncBatchNorm, "group")}
    assert (model[0].training, model[0].eps, model[0].momentum, model[4].group) == (False, 0.5, None, "group")


def test_bad_arguments():
    with pytest.raises(ValueError, match="SyncBatchNorm: x must have 4 channels, got 3"):
        SyncBatchNorm(4)(torch.rand(5, 3))
    with pytest.raises(ValueError, match=r"SyncBatchNorm: x must have shape \[N, C\] or"):
        SyncBatchNorm(4)(torch.rand(4))
