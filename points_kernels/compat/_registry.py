"""The table of layers. Installing, lazy loading and the tests all read it."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec

from .._core.checks import Checker
from ._finder import EXTENSION, Answer


@dataclass(frozen=True)
class Layer:
    name: str
    """Its folder in `compat`, and what `install` calls it."""
    replaces: str | None
    """The original's import path. It may be a child of a package that stays real, as `pytorch3d._C` is.

    None if the original's modules have no common top, and are all under `also`.
    """
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For a module of the layer ("" is its top), the submodules over which the original spread its names."""
    also: Mapping[str, str] = field(default_factory=dict)
    """Further import paths that it answers to, each with its module's path within `compat`."""
    companions: Mapping[str, str] = field(default_factory=dict)
    """The same for parts of the original's dependencies, which it answers to only if those are missing."""
    generated: Mapping[str, str] = field(default_factory=dict)
    """The same for files that the original's build writes, which it answers to only if it has not."""
    gpu_only: Mapping[str, str] = field(default_factory=dict)
    """The same for Python files of the original that need a GPU. Unasked, it answers if there is none."""
    extensions: Mapping[str, str] = field(default_factory=dict)
    """The same for the names that it answers to in `torch.utils.cpp_extension.load` and `load_inline`."""
    by_name: bool = False
    """Whether `run` uses it only if it is named, because it would change code that works without it."""
    pyg_flag: str | None = None
    """If some releases of PyG cannot do without it, the flag in which they note whether they found it."""

    @property
    def package(self) -> str:
        return f"{__package__}.{self.name}"

    def paths(self) -> dict[str, str]:
        """Every import path that it answers to here, with its module's path within `compat`."""
        top = {self.replaces: self.name} if self.replaces else {}
        missing = {path: module for path, module in self.companions.items() if _is_missing(path)}
        return {**top, **self.also, **missing, **self.generated, **self.gpu_only}

    def answers(self) -> dict[str, Answer]:
        """What the finder needs, for a layer that was asked for."""
        modules = self.paths() | {EXTENSION + name: module for name, module in self.extensions.items()}
        return {
            name: Answer(f"{__package__}.{module}", gives_way=name in self.generated)
            for name, module in modules.items()
        }


def _is_missing(path: str) -> bool:
    package = path.partition(".")[0]
    return package not in sys.modules and find_spec(package) is None


_FUNCTIONAL = (
    "activation",
    "conv",
    "count",
    "crop",
    "devoxelize",
    "downsample",
    "hash",
    "pooling",
    "query",
    "voxelize",
)
_UTILS = ("collate", "quantize", "tune", "utils")
_TORCHSPARSE_1 = {
    "": ("operators", "version"),
    "backbones": ("modules", "modules.blocks", "resnet", "unet"),
    "nn": (
        "modules",
        "modules.activation",
        "modules.bev",
        "modules.conv",
        "modules.crop",
        "modules.norm",
        "modules.pooling",
    ),
    "nn.functional": _FUNCTIONAL,
    "nn.utils": ("apply", "kernel"),
    "utils": _UTILS,
}
_TORCHSPARSE_2 = _TORCHSPARSE_1 | {
    "nn.functional": (*_FUNCTIONAL, "conv_config", "conv_mode", "conv.conv_config", "conv.conv_mode"),
    "utils": (*_UTILS, "to_dense"),
}
_POINTOPS = (
    "functions",
    "functions.aggregation",
    "functions.attention",
    "functions.grouping",
    "functions.interpolation",
    "functions.query",
    "functions.sampling",
    "functions.subtraction",
    "functions.utils",
)
_TORCH_CLUSTER = ("fps", "graclus", "grid", "knn", "nearest", "radius", "rw", "sampler")
_MINKOWSKI_ENGINE = {
    "": (
        "MinkowskiBroadcast",
        "MinkowskiChannelwiseConvolution",
        "MinkowskiCommon",
        "MinkowskiConvolution",
        "MinkowskiCoordinateManager",
        "MinkowskiInterpolation",
        "MinkowskiKernelGenerator",
        "MinkowskiNetwork",
        "MinkowskiNonlinearity",
        "MinkowskiNormalization",
        "MinkowskiOps",
        "MinkowskiPooling",
        "MinkowskiPruning",
        "MinkowskiSparseTensor",
        "MinkowskiTensor",
        "MinkowskiTensorField",
        "MinkowskiUnion",
    ),
}
_PCDET_OPS = {
    "det3d.ops.iou3d_nms.iou3d_nms_cuda": "pcdet_ops.iou3d_nms_cuda",
    "pcdet.ops.bev_pool.bev_pool_ext": "pcdet_ops.bev_pool_ext",
    "pcdet.ops.ingroup_inds.ingroup_inds_cuda": "pcdet_ops.ingroup_inds_cuda",
    "pcdet.ops.iou3d_nms.iou3d_nms_cuda": "pcdet_ops.iou3d_nms_cuda",
    "pcdet.ops.ioubev_nms.ioubev_nms_cuda": "pcdet_ops.ioubev_nms_cuda",
    "pcdet.ops.pointnet2.pointnet2_batch.pointnet2_batch_cuda": "_common.pointnet2_batch",
    "pcdet.ops.pointnet2.pointnet2_stack.pointnet2_stack_cuda": "pcdet_ops.pointnet2_stack_cuda",
    "pcdet.ops.roiaware_pool3d.roiaware_pool3d_cuda": "pcdet_ops.roiaware_pool3d_cuda",
    "pcdet.ops.roipoint_pool3d.roipoint_pool3d_cuda": "pcdet_ops.roipoint_pool3d_cuda",
}
_MMDET3D_SCORING = {"mmdet3d.evaluation.functional.kitti_utils.rotate_iou": "_common.rotate_iou"}
_SCORING = _MMDET3D_SCORING | {
    "pcdet.datasets.kitti.kitti_object_eval_python.rotate_iou": "_common.rotate_iou",
    "pcdet.datasets.once.once_eval.iou_utils": "_common.rotate_iou",
}
_CHAMFER = {f"chamfer_{dims}D": "chamfer.in_place" for dims in (2, 3, 5, 6)}
_GRNET = dict.fromkeys(("cubic_feature_sampling", "gridding", "gridding_distance"), "chamfer.grnet")
_SOFT_MATCHING = dict.fromkeys(("emd_cuda", "emd_ext"), "emd.soft")
_KPCONV = {
    "cpp_wrappers.cpp_neighbors.radius_neighbors": "kpconv",
    "cpp_wrappers.cpp_subsampling.grid_subsampling": "kpconv",
    "geotransformer.ext": "kpconv.geotransformer",
}
_POINTGROUP = dict.fromkeys(("PG_OP", "softgroup.ops.ops"), "pointgroup_ops.compiled")

LAYERS = {
    layer.name: layer
    for layer in (
        Layer("MinkowskiEngine", replaces="MinkowskiEngine", aliases=_MINKOWSKI_ENGINE),
        Layer("chamfer", replaces="chamfer", also=_CHAMFER, companions=_GRNET, extensions=_CHAMFER),
        Layer("emd", replaces="emd", also=_SOFT_MATCHING, extensions=_SOFT_MATCHING),
        Layer("flash_attn", replaces="flash_attn", aliases={"": ("flash_attn_interface",)}, by_name=True),
        Layer("knn_cuda", replaces="knn_cuda"),
        Layer("kpconv", replaces=None, also=_KPCONV),
        Layer("mmcv", replaces="mmcv._ext", gpu_only=_MMDET3D_SCORING),
        Layer(
            "pcdet_ops",
            replaces=None,
            also=_PCDET_OPS,
            generated={"pcdet.version": "pcdet_ops.version"},
            gpu_only=_SCORING,
        ),
        Layer("pointgroup_ops", replaces="pointgroup_ops", also=_POINTGROUP),
        Layer(
            "pointnet2_ops",
            replaces="pointnet2_ops",
            aliases={"": ("_version",)},
            also={"pointnet2_batch_cuda": "_common.pointnet2_batch"},
        ),
        Layer(
            "pointops",
            replaces="pointops",
            aliases={"": _POINTOPS},
            also={"pointops_cuda": "pointops.compiled"},
        ),
        Layer("pvcnn", replaces=None, extensions={"_pvcnn_backend": "pvcnn"}),
        Layer("pyg_lib", replaces="pyg_lib", pyg_flag="WITH_KNN"),
        Layer("pytorch3d", replaces="pytorch3d._C"),
        Layer(
            "spconv",
            replaces="spconv",
            aliases={"": ("algo",), "pytorch": ("identity",)},
            companions={"cumm.tensorview": "spconv.tensorview"},
        ),
        Layer("spconv_legacy", replaces="spconv", by_name=True),
        Layer(
            "torch_cluster",
            replaces="torch_cluster",
            aliases={"": _TORCH_CLUSTER},
            pyg_flag="WITH_TORCH_CLUSTER",
        ),
        Layer("torch_points_kernels", replaces="torch_points_kernels"),
        Layer(
            "torch_scatter", replaces="torch_scatter", aliases={"composite": ("logsumexp", "softmax", "std")}
        ),
        Layer("torchsparse", replaces="torchsparse", aliases=_TORCHSPARSE_2),
        Layer("torchsparse_legacy", replaces="torchsparse", aliases=_TORCHSPARSE_1, by_name=True),
    )
}

# Unrelated projects use these import paths too, so each is answered only if it is asked for by name.
ON_REQUEST = {"pointnet2._ext": "pointnet2_ops._ext"}


def answers_for(check: Checker, names: Iterable[str]) -> dict[str, Answer]:
    """For each import path or extension of these layers, the module of ours that stands in for it."""
    answers: dict[str, Answer] = {}
    claimants: dict[str, str] = {}
    for name in names:
        if check.choice("layer", name, (*LAYERS, *ON_REQUEST)) in LAYERS:
            claimed = LAYERS[name].answers()
        else:
            claimed = {name: Answer(f"{__package__}.{ON_REQUEST[name]}")}
        for path, answer in claimed.items():
            rival = claimants.setdefault(path, name)
            if answers.get(path, answer) != answer:
                raise check.error(f"both {rival} and {name} import as {path!r}; name only one")
        answers |= claimed
    if not answers:
        raise check.error(f"name at least one of {', '.join(map(repr, LAYERS))}")
    return answers


def unasked_answers(has_gpu: bool) -> dict[str, Answer]:
    """The same for `run` with no list of layers, where ours give way to whatever could do the work."""
    answers: dict[str, Answer] = {}
    for layer in LAYERS.values():
        if layer.by_name:
            continue
        for name, answer in layer.answers().items():
            needs_gpu = name in layer.gpu_only or name.startswith(EXTENSION)
            unasked = Answer(
                answer.module,
                gives_way=has_gpu or not needs_gpu,
                makes_parents=name in layer.companions,
                unasked=layer.name,
            )
            answers.setdefault(name, unasked)  # a module of two layers is announced as the first one's
    return answers
