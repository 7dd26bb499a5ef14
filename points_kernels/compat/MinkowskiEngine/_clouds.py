"""Pooling over whole clouds, and broadcasting back to their rows."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import sparse
from ..._core.checks import Checker
from ...ops.gather import take_rows
from ._base import MinkowskiModuleBase
from ._enums import PoolingMode
from ._keys import CoordinateMapKey
from ._sparse_tensor import SparseTensor, assemble, check_sparse
from ._tensor import TensorBase, check_tensor

_REDUCTIONS = {"SUM": "sum", "AVG": "mean", "MAX": "max"}


def as_native(x: TensorBase, features: Tensor) -> sparse.SparseTensor:
    """For native layers that read nothing but the batch ids."""
    if isinstance(x, SparseTensor):
        return sparse.SparseTensor(features, x._set().sites)
    return sparse.SparseTensor(features, pad(x._stored_coordinates()[:, :1].round().int(), (0, 3)))


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """Gives a row at (b, 0, ..., 0) for each of the manager's clouds, in order. An empty cloud has zeros."""

    def __init__(self, mode: PoolingMode = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX) -> None:
        super().__init__()
        if not isinstance(mode, PoolingMode) or not mode.name.startswith("GLOBAL"):
            raise Checker(type(self).__name__).error(f"mode must be a global PoolingMode, got {mode!r}")
        self.pooling_mode = mode

    def forward(
        self, input: TensorBase, coordinates: CoordinateMapKey | SparseTensor | None = None
    ) -> SparseTensor:
        """`coordinates` may name an earlier result, whose clouds are then the rows."""
        check = Checker(type(self).__name__)
        features, manager = check_tensor(check, "input", input)._checked(check), input._manager
        key = coordinates._key if isinstance(coordinates, SparseTensor) else coordinates
        key = manager.origin() if key is None else key
        ids = manager._set(key).sites.coords[:, 0]
        pooled = sparse.global_pool(
            as_native(input, features), _REDUCTIONS[self.pooling_mode.name.split("_")[1]]
        )
        return assemble(take_rows(pooled, torch.where(ids < len(pooled), ids, -1), check.op), key, manager)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    pass


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    def __init__(self, mode: PoolingMode = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX) -> None:
        super().__init__(mode)


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    def __init__(self, mode: PoolingMode = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX) -> None:
        super().__init__(mode)


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Gives each row of `input` its cloud's row of `input_glob`."""

    def forward(self, input: TensorBase, input_glob: SparseTensor) -> TensorBase:
        check = Checker(type(self).__name__)
        features = check_tensor(check, "input", input)._checked(check, (input.dtype,))
        per_cloud, clouds = check_sparse(check, "input_glob", input_glob)._checked(check), input_glob._set()
        ids = clouds.sites.order().sites[:, 0]
        check.contents(ids[1:] != ids[:-1], "input_glob must have one row for each cloud", lambda: "several")
        batch = input._stored_coordinates()[:, 0]
        rows = clouds.rows_of_clouds(batch)
        rule = "input_glob must have a row for each cloud"
        check.contents(rows >= 0, rule, lambda: f"none for {int(batch[rows < 0][0])}")
        return input._like(self._combine(features, take_rows(per_cloud, rows, check.op)))

    def _combine(self, own: Tensor, of_cloud: Tensor) -> Tensor:
        return of_cloud


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    def _combine(self, own: Tensor, of_cloud: Tensor) -> Tensor:
        return own + of_cloud


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    def _combine(self, own: Tensor, of_cloud: Tensor) -> Tensor:
        return own * of_cloud


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    def _combine(self, own: Tensor, of_cloud: Tensor) -> Tensor:
        return torch.cat([own, of_cloud], 1)
