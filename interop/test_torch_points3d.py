"""torch-points3d's own backbones train a step on our ops."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import nn
from torch_geometric.data import Batch, Data
from torch_points3d import ops
from torch_points3d.applications.kpconv import KPConv
from torch_points3d.applications.pointnet2 import PointNet2
from torch_points3d.applications.rsconv import RSConv
from torch_points3d.applications.sparseconv3d import SparseConv3d

from points_kernels import compat

DENSE_OPS = {"ball_query", "furthest_point_sample", "grouping_operation", "three_interpolate", "three_nn"}


@pytest.fixture
def calls(monkeypatch: pytest.MonkeyPatch) -> Counter[str]:
    """This fork calls its own `ops` where the original called torch-points-kernels. Ours replace them."""
    counts = Counter[str]()

    def counted(name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            counts[name] += 1
            return getattr(compat.torch_points_kernels, name)(*args, **kwargs)

        return call

    for name in DENSE_OPS:
        monkeypatch.setattr(ops, name, counted(name))
    return counts


def assert_trains_a_step(model: nn.Module, data: Data, shape: tuple[int, ...]) -> None:
    def loss() -> torch.Tensor:
        torch.manual_seed(0)
        out = model(data.clone()).x
        assert out.shape == shape
        return (out - 1).square().mean()

    before = loss()
    before.backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
    assert all(gradient is not None and gradient.isfinite().all() for gradient in gradients)
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert loss() < before


@pytest.mark.parametrize(
    ("build", "options"), [(PointNet2, {"num_layers": 3, "multiscale": True}), (RSConv, {"num_layers": 4})]
)
def test_dense_backbones(
    build: Callable[..., nn.Module], options: dict[str, Any], calls: Counter[str]
) -> None:
    model = build("unet", input_nc=3, output_nc=5, **options)
    assert_trains_a_step(model, Data(pos=torch.rand(2, 1024, 3), x=torch.randn(2, 1024, 3)), (2, 5, 1024))
    assert set(calls) == DENSE_OPS


def test_kpconv(calls: Counter[str]) -> None:
    clouds = [Data(pos=torch.rand(500, 3) * 0.4, x=torch.randn(500, 4)) for _ in range(2)]
    model = KPConv("unet", input_nc=3, output_nc=5, num_layers=4, in_feat=16)
    assert_trains_a_step(model, Batch.from_data_list(clouds), (1000, 5))
    assert calls["ball_query"]


def test_sparse_conv3d() -> None:
    compat.install("torchsparse_legacy")
    sites = (torch.rand(2, 24, 24, 24) < 0.05).nonzero()
    model = SparseConv3d("unet", input_nc=3, output_nc=5, num_layers=4, backend="torchsparse")
    assert any(isinstance(module, compat.torchsparse_legacy.nn.Conv3d) for module in model.modules())
    data = Batch(x=torch.randn(len(sites), 3), coords=sites[:, 1:], batch=sites[:, 0])
    assert_trains_a_step(model, data, (len(sites), 5))
