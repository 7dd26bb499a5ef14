"""Unedited import lines find the layers."""

import re
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

from points_kernels import compat
from points_kernels.compat._finder import FINDER
from points_kernels.compat._registry import LAYERS, ON_REQUEST

ORIGINALS = {path.partition(".")[0] for layer in LAYERS.values() for path in layer.paths()} | {
    "cumm",
    "host",
    "pointnet2",
}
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
    "flash_attn": """
import flash_attn
from flash_attn.flash_attn_interface import flash_attn_varlen_qkvpacked_func
assert flash_attn.flash_attn_varlen_qkvpacked_func is flash_attn_varlen_qkvpacked_func
""",
    "chamfer": """
import chamfer, chamfer_3D, cubic_feature_sampling, gridding, gridding_distance
from torch.utils.cpp_extension import load
assert load(name="chamfer_3D", sources=["absent.cu"]) is chamfer_3D and chamfer.forward != chamfer_3D.forward
""",
    "emd": """
import emd, emd_cuda
from torch.utils.cpp_extension import load
assert load(name="emd_ext", sources=["absent.cu"]).approxmatch_forward is emd_cuda.approxmatch_forward
""",
    "knn_cuda": "from knn_cuda import KNN, knn",
    "kpconv": """
import cpp_wrappers.cpp_neighbors.radius_neighbors as cpp_neighbors
import cpp_wrappers.cpp_subsampling.grid_subsampling as cpp_subsampling
from geotransformer.ext import grid_subsampling, radius_neighbors
cpp_neighbors.batch_query, cpp_subsampling.subsample, cpp_subsampling.subsample_batch
""",
    "pointgroup_ops": """
import PG_OP
from pointgroup_ops import ballquery_batch_p, bfs_cluster, voxelization, voxelization_idx
from softgroup.ops import ops
PG_OP.roipool_fp, ops.get_mask_label
""",
    "pvcnn": """
from torch.utils.cpp_extension import load
load(name="_pvcnn_backend", extra_cflags=["-O3"], sources=["absent.cu"]).trilinear_devoxelize_forward
""",
    "pcdet_ops": """
from det3d.ops.iou3d_nms.iou3d_nms_cuda import boxes_iou_bev_cpu
from mmdet3d.evaluation.functional.kitti_utils.rotate_iou import rotate_iou_gpu_eval
from pcdet.datasets.kitti.kitti_object_eval_python.rotate_iou import rotate_iou_gpu_eval
from pcdet.datasets.once.once_eval.iou_utils import rotate_iou_gpu_eval
from pcdet.ops.bev_pool import bev_pool_ext
from pcdet.ops.ingroup_inds import ingroup_inds_cuda
from pcdet.ops.iou3d_nms import iou3d_nms_cuda
from pcdet.ops.ioubev_nms.ioubev_nms_cuda import nms_gpu
from pcdet.ops.pointnet2.pointnet2_batch import pointnet2_batch_cuda
from pcdet.ops.pointnet2.pointnet2_stack import pointnet2_stack_cuda
from pcdet.ops.roiaware_pool3d import roiaware_pool3d_cuda
from pcdet.ops.roipoint_pool3d import roipoint_pool3d_cuda
from pcdet.version import __version__
bev_pool_ext.bev_pool_forward, ingroup_inds_cuda.forward, iou3d_nms_cuda.nms_gpu, roipoint_pool3d_cuda.forward
pointnet2_batch_cuda.farthest_point_sampling_wrapper, pointnet2_stack_cuda.voxel_query_wrapper
assert callable(roiaware_pool3d_cuda.points_in_boxes_cpu) and __version__.startswith("0.6")
""",
    "pointnet2_ops": """
import pointnet2_batch_cuda, pointnet2_ops._ext as _ext
from pointnet2_ops import pointnet2_utils
from pointnet2_ops._version import __version__
from pointnet2_ops.pointnet2_modules import PointnetFPModule, PointnetSAModuleMSG, _PointnetSAModuleBase
pointnet2_batch_cuda.furthest_point_sampling_wrapper, _ext.group_points_grad, pointnet2_utils.BallQuery.apply
""",
    "pointops": """
import pointops, pointops_cuda
from pointops.functions.query import knn_query
assert pointops.knn_query is knn_query and callable(pointops.grouping) and callable(pointops.interpolation)
""",
    "pyg_lib": """
import inspect, pyg_lib, pyg_lib.ops
assert all(hasattr(pyg_lib.ops, name) for name in ("fps", "knn", "radius", "nearest", "grid_cluster"))
assert not hasattr(pyg_lib.ops, "segment_matmul") and not hasattr(pyg_lib, "partition")
assert "edge_time" not in inspect.signature(pyg_lib.sampler.neighbor_sample).parameters
""",
    "pytorch3d": """
from pytorch3d import _C
assert _C.MAX_UINT == 4294967295 and _C.EPS == 1e-6 and callable(_C.knn_points_idx)
""",
    "torch_cluster": """
import importlib.util, torch_cluster
from torch_cluster import graclus_cluster, random_walk
from torch_cluster.knn import knn
assert torch_cluster.knn is knn and "batch_size" in knn.__doc__ and importlib.util.find_spec("torch_cluster")
""",
    "torch_scatter": """
import torch_scatter
from torch_scatter.composite import scatter_softmax
from torch_scatter.composite.std import scatter_std
from torch_scatter.scatter import scatter
from torch_scatter.segment_csr import gather_csr, segment_csr
from torch_scatter.utils import broadcast
assert torch_scatter.scatter is scatter and torch_scatter.segment_csr is segment_csr
""",
    "torchsparse_legacy": f"{TORCHSPARSE}from torchsparse import PointTensor",
    "torchsparse": f"""{TORCHSPARSE}
from torchsparse.utils.tensor_cache import TensorCache
torchsparse.backend.GPUHashTable, torchsparse.utils.to_dense.__call__, F.conv_config.get_default_conv_config
""",
    "MinkowskiEngine": """
import MinkowskiEngine as ME, MinkowskiEngine.MinkowskiFunctional as MEF, MinkowskiEngine.MinkowskiOps as ops
from MinkowskiEngine import MinkowskiNetwork, SparseTensor
from MinkowskiEngine.MinkowskiConvolution import MinkowskiConvolution
from MinkowskiEngine.MinkowskiPooling import MinkowskiAvgPooling
from MinkowskiEngine.modules.resnet_block import BasicBlock, Bottleneck
from MinkowskiEngine.utils import sparse_collate
from MinkowskiEngine.utils.quantization import sparse_quantize
assert ME.MinkowskiConvolution is MinkowskiConvolution and ops.SparseTensor is SparseTensor and MEF.relu
assert ME.__version__ == "0.5.4" and ME.is_cuda_available() in (False, True)
""",
    "mmcv": """
import mmcv._ext as ext
from mmdet3d.evaluation.functional.kitti_utils.rotate_iou import rotate_iou_gpu_eval
assert ext.hard_voxelize_forward.__module__.endswith("_voxels") and hasattr(ext, "roi_align_forward")
""",
    "spconv_legacy": """
import importlib.util, spconv, spconv.functional as Fsp
from spconv import SparseConv3d, SubMConv3d, ops
from spconv.identity import Identity
from spconv.modules import SparseModule
from spconv.utils import VoxelGenerator, VoxelGeneratorV2, rbbox_iou
assert spconv.conv.SparseConvolution and not importlib.util.find_spec("spconv.pytorch")
""",
    "spconv": """
import spconv, spconv.pytorch
from spconv.algo import ConvAlgo
from spconv.pytorch import ops
from spconv.pytorch.core import ImplicitGemmIndiceData, IndiceData, expand_nd, scatter_nd
from spconv.pytorch.hash import HashTable
from spconv.pytorch.identity import Identity
from spconv.utils import nullcontext, rbbox_intersection, rbbox_iou
from spconv.pytorch import SparseConv4d, SparseConvTensor, SparseConvTranspose2d, SparseModule, SubMConv4d
from spconv.pytorch.conv import SparseConvolution
from spconv.pytorch.functional import sparse_add
from spconv.pytorch.tables import AddTableMisaligned
from spconv.pytorch.utils import PointToVoxel
from spconv.utils import Point2VoxelCPU3d, VoxelGeneratorV2
import cumm.tensorview as tv
from cumm import tensorview
assert tv is tensorview and tv.from_numpy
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
    if original := LAYERS[layer].replaces:
        assert sys.modules[original] is getattr(compat, layer)


def test_the_docs_list_the_layers_of_the_registry():
    page = (Path(__file__).parents[2] / "docs" / "migration" / "README.md").read_text("utf-8")
    with_a_page = ",".join(re.findall(r"^\|.*\| `(\S+)` \| \[.*\]\(.*\.md.*\|$", page, re.MULTILINE))
    assert set(with_a_page.split(",")) == {*LAYERS, *ON_REQUEST}
    assert set(re.findall(r'`"(\S+)"`', compat.install.__doc__)) == {*LAYERS, *ON_REQUEST}


def test_two_layers_may_share_a_module():
    compat.install("mmcv", "pcdet_ops")
    assert import_module("mmdet3d.evaluation.functional.kitti_utils.rotate_iou").rotate_iou_gpu_eval


def test_a_real_companion_is_left_alone(monkeypatch, tmp_path):
    (tmp_path / "cumm").mkdir()
    (tmp_path / "cumm" / "tensorview.py").write_text("REAL = True")
    monkeypatch.syspath_prepend(tmp_path)
    compat.install("spconv")

    from cumm import tensorview

    assert tensorview.REAL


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


@pytest.mark.parametrize(
    ("flag", "needed", "unneeded"),
    [("WITH_KNN", "pyg_lib", "torch_cluster"), ("WITH_TORCH_CLUSTER", "torch_cluster", "pyg_lib")],
    ids=["PyG 2.8", "PyG 2.7"],
)
def test_it_refuses_to_come_too_late_for_pyg(monkeypatch, flag, needed, unneeded):
    flags = SimpleNamespace(**{flag: False})
    monkeypatch.setitem(sys.modules, "torch_geometric.typing", flags)
    with pytest.raises(ImportError, match=f"torch_geometric is already imported, and looks for {needed}"):
        compat.install("torch_scatter", needed)
    assert not FINDER.layers
    compat.install("torch_scatter", unneeded)
    setattr(flags, flag, True)
    compat.install(needed)
    assert sys.modules[needed] is getattr(compat, needed)


def test_nothing_is_imported_or_installed_unasked():
    script = """
import sys, points_kernels
assert "points_kernels.compat" not in sys.modules
import points_kernels.compat.torchsparse.nn.functional.devoxelize
assert "torchsparse" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(compat.__file__).parents[2])


@pytest.mark.linux
def test_one_layer_loads_no_other():
    """Each in a fork of one process, so that torch is imported only once."""
    script = f"""
import importlib, os, sys, points_kernels.compat
def loaded():
    return [name for name in {list(LAYERS)} if f"points_kernels.compat.{{name}}" in sys.modules]
assert loaded() == []
for layer in points_kernels.compat._LAYERS.values():
    if os.fork() == 0:
        points_kernels.compat.install(layer.name)
        for path in layer.paths():
            importlib.import_module(path)
        for name in layer.extensions:
            importlib.import_module("torch.utils.cpp_extension").load(name, [])
        assert loaded() == [layer.name], loaded()
        os._exit(0)
    assert os.wait()[1] == 0, layer.name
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


def test_a_missing_parent_is_named_as_the_cause(monkeypatch):
    monkeypatch.setitem(LAYERS, "pytorch3d", replace(LAYERS["pytorch3d"], replaces="host._C"))
    compat.install("pytorch3d")
    with pytest.raises(ModuleNotFoundError, match=r"supplies only host\._C, and the rest of host is not"):
        import_module("host.ops")


def test_an_ambiguous_name_is_answered_only_on_request():
    compat.install("pointnet2_ops")
    with pytest.raises(ModuleNotFoundError):
        import_module("pointnet2._ext")
    compat.install("pointnet2._ext")
    assert import_module("pointnet2._ext") is compat.pointnet2_ops._ext


@pytest.mark.parametrize("installed", [True, False])
def test_a_companion_stands_in_only_for_a_missing_package(monkeypatch, tmp_path, installed):
    if installed:
        (tmp_path / "host").mkdir()
        (tmp_path / "host" / "part.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    layer = replace(LAYERS["torch_scatter"], companions={"host.part": "torch_scatter.utils"})
    monkeypatch.setitem(LAYERS, layer.name, layer)
    compat.install(layer.name)
    assert (import_module("host.part") is compat.torch_scatter.utils) != installed
