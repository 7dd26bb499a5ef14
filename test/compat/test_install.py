"""Unedited import lines find the layers."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest

from points_kernels import compat
from points_kernels.compat._finder import FINDER
from points_kernels.compat._registry import LAYERS

ORIGINALS = {layer.replaces.partition(".")[0] for layer in LAYERS.values()} | {"host"}
TORCHSPARSE = """
import torchsparse, torchsparse.backends, torchsparse.nn as spnn, torchsparse.nn.functional as F
from torchsparse import SparseTensor, cat, nn, tune
from torchsparse.backbones import SparseResNet21D, SparseResUNet42
from torchsparse.backbones.modules import SparseConvBlock, SparseConvTransposeBlock, SparseResBlock
from torchsparse.backbones.resnet import SparseResNet
from torchsparse.backbones.unet import SparseResUNet
from torchsparse.nn.functional.devoxelize import calc_ti_weights
from torchsparse.nn.modules.conv import Conv3d
from torchsparse.nn.utils import *
from torchsparse.tensor import PointTensor
from torchsparse.utils import *
from torchsparse.utils.collate import sparse_collate, sparse_collate_fn
from torchsparse.utils.quantize import sparse_quantize
fapply, get_kernel_offsets, make_ntuple, make_tensor, make_divisible
assert Conv3d is spnn.Conv3d and F.devoxelize.calc_ti_weights is calc_ti_weights
"""
IMPORTS = {
    "torchsparse_legacy": f"{TORCHSPARSE}from torchsparse import PointTensor",
    "torchsparse": f"""{TORCHSPARSE}
from torchsparse.utils.tensor_cache import TensorCache
torchsparse.backend.GPUHashTable, torchsparse.utils.to_dense.__call__, F.conv_config.get_default_conv_config
""",
    "spconv": """
import spconv, spconv.pytorch
from spconv.pytorch import SparseConv4d, SparseConvTensor, SparseConvTranspose2d, SparseModule, SubMConv4d
from spconv.pytorch.conv import SparseConvolution
from spconv.utils import VoxelGeneratorV2
assert float(spconv.__version__[2:]) >= 2.2 and spconv.constants.SPCONV_USE_DIRECT_TABLE
""",
    "torch_points_kernels": """
import torch_points_kernels as tp
import torch_points_kernels.points_cpu
from torch_points_kernels.chamfer_dist import ChamferFunction, chamfer_dist
from torch_points_kernels.cluster import grow_proximity, region_grow
from torch_points_kernels.cubic_feature_sampling import CubicFeatureSamplingFunction, cubic_feature_sampling
from torch_points_kernels.gridding import GriddingFunction, gridding
from torch_points_kernels.knn import knn
from torch_points_kernels.metrics import instance_iou
from torch_points_kernels.torchpoints import ThreeInterpolate, ball_query_dense
assert tp.knn is knn and tp.gridding.gridding is gridding and callable(tp.gridding)
""",
}


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    FINDER.layers.clear()
    for name in [name for name in sys.modules if name.partition(".")[0] in ORIGINALS]:
        del sys.modules[name]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports(layer):
    compat.install(layer)
    compat.install(layer)
    exec(IMPORTS[layer], {})
    assert sys.modules[LAYERS[layer].replaces] is getattr(compat, layer)


def test_it_refuses_to_replace_anything():
    sys.modules["spconv"] = ModuleType("spconv")
    with pytest.raises(ImportError, match="'spconv' is already imported"):
        compat.install("torchsparse", "spconv")
    assert "torchsparse" not in sys.modules
    with pytest.raises(ValueError, match="name only one"):
        compat.install("torchsparse", "torchsparse_legacy")
    compat.install("torchsparse")
    with pytest.raises(ImportError, match="'torchsparse' is already imported"):
        compat.install("torchsparse_legacy")
    with pytest.raises(ValueError, match="got 'minkowski'"):
        compat.install("minkowski")


def test_nothing_is_imported_or_installed_unasked():
    script = """
import sys, points_kernels
assert "points_kernels.compat" not in sys.modules
import points_kernels.compat.torchsparse.nn.functional.devoxelize
assert "torchsparse" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(compat.__file__).parents[2])


@pytest.mark.parametrize("layer", LAYERS)
def test_one_layer_loads_no_other(layer):
    script = f"""
import sys, points_kernels.compat
def loaded():
    return [name for name in {list(LAYERS)} if f"points_kernels.compat.{{name}}" in sys.modules]
assert loaded() == []
points_kernels.compat.install({layer!r})
assert loaded() == [{layer!r}]
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(compat.__file__).parents[2])


@pytest.mark.parametrize("has_parent", [True, False])
def test_a_layer_stands_in_for_a_child_of_a_real_package(monkeypatch, tmp_path, has_parent):
    if has_parent:
        (tmp_path / "host" / "ops").mkdir(parents=True)
        (tmp_path / "host" / "__init__.py").write_text("from . import ops, other")
        (tmp_path / "host" / "other.py").write_text("REAL = True")
        (tmp_path / "host" / "ops" / "__init__.py").write_text("raise ImportError('not compiled')")
    monkeypatch.syspath_prepend(tmp_path)
    name = "torch_points_kernels"
    monkeypatch.setitem(LAYERS, name, replace(LAYERS[name], replaces="host.ops"))
    compat.install(name)
    assert "host" not in sys.modules

    import host.ops.knn

    assert host.ops is compat.torch_points_kernels
    assert host.ops.knn is sys.modules["host.ops.knn"].knn
    assert host.ops.__name__ == host.ops.__spec__.name == f"points_kernels.compat.{name}"
    assert hasattr(host, "other") == has_parent
