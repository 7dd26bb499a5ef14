"""Which function translates each dispatcher op."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from onnxscript import ir, opset18

from .._core.torch_internals import add_to_onnx_graph
from . import _aten, _conv, _maps, _rows, _sampling, _search, _sites
from ._graph import Value, recording
from ._guards import NotExportableError

# Each takes its op's arguments, with a `Value` for a tensor.
_TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "ball_query": _search.ball_query,
    "batch_offsets": _rows.batch_offsets,
    "furthest_point_sample": _sampling.furthest_point_sample,
    "gather": _rows.gather,
    "gather_csr": _rows.gather_csr,
    "interpolate": _rows.interpolate,
    "inverse_distance_weights": _rows.inverse_distance_weights,
    "kernel_map": _maps.kernel_map,
    "knn": _search.knn,
    "packed_rows": _rows.packed_rows,
    "plan_conv": _maps.plan_conv,
    "pool": _conv.pool,
    "reach_sites": _sites.reach_sites,
    "scatter": _rows.scatter,
    "segment_csr": _rows.segment_csr,
    "sort_sites": _sites.sort_sites,
    "sparse_conv": _conv.sparse_conv,
    "voxelize": _sites.voxelize,
    "voxelize_on_grid": _sites.voxelize,
    "window_map": _maps.window_map,
}

# The public calls behind the ops that have no translation, where their names differ.
_CALLERS = {
    "box_members": "the pooling of points in boxes",
    "box_overlap": "boxes.iou_bev and boxes.iou_3d",
    "fit_normals": "estimate_normals",
    "grow_clusters": "region_grow",
    "neighbour_dist2": "chamfer_dist",
    "nms_mask": "boxes.nms",
    "spread": "gridding, and of gradients",
}


def for_exporter(name: str, translation: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(argument: Any) -> Any:
        if not isinstance(argument, ir.Value):
            return argument
        if argument.dtype == ir.DataType.BFLOAT16:
            raise NotExportableError(f"{name} in bfloat16", "use float32 or float16, without autocast")
        return Value(argument)

    def translate(*args: Any, **kwargs: Any) -> Any:
        with recording() as nodes:
            results = translation(*map(wrapped, args), **{key: wrapped(item) for key, item in kwargs.items()})
        add_to_onnx_graph(nodes)
        # The exporter renames each result, so that must be a new value of its own.
        identity: Any = opset18.Identity
        if isinstance(results, Value):
            return identity(results.raw)
        return [identity(result.raw) for result in results]

    return translate


def _refusal(name: str) -> Callable[..., NoReturn]:
    subject = f"{name}, the op of {_CALLERS[name]}," if name in _CALLERS else name

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotExportableError(subject, "run that step outside the exported model")

    return refuse


def translation_table() -> dict[Any, Callable[..., Any]]:
    """Returns the `custom_translation_table` for those who call `torch.onnx.export` themselves.

    torch's exporter drops the checks that are made in Python, such as that of `to_dense` on its grid.
    `export` keeps them.

    Example:
        >>> torch.ops.points_kernels.knn.default in translation_table()
        True
    """
    ours, aten = torch.ops.points_kernels, torch.ops.aten
    table = {
        aten.searchsorted.Tensor: for_exporter("searchsorted", _aten.searchsorted),
        aten.sort.stable: for_exporter("sort", _aten.stable_sort),
    }
    for name in list(ours):
        if name in _TRANSLATIONS:
            table[getattr(ours, name).default] = for_exporter(name, _TRANSLATIONS[name])
        else:
            table[getattr(ours, name).default] = _refusal(name)
    return table
