"""The coordinate manager, which names the sets that derive from one input."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.checks import Checker
from ..._core.dtypes import POSITIONS
from ..._core.torch_internals import unwrapped
from ...topology.kernel import ONES
from ._axes import PerAxis, check_dimension, library_axes, native_axes, per_axis
from ._coordinates import CoordinateSet, floored
from ._corners import corners_of, listed
from ._enums import CoordinateMapType, GPUMemoryAllocatorType, MinkowskiAlgorithm, RegionType
from ._kernels import KernelGenerator, Window
from ._keys import CoordinateMapKey, Name

Key = CoordinateMapKey
Inserted = tuple[Key, tuple[Tensor, Tensor]]


class CoordinateManager:
    """A table from keys to coordinates. It keeps no kernel maps: each set's native sites do that.

    The arguments after `D` are speed settings.
    """

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: CoordinateMapType | None = None,
        allocator_type: GPUMemoryAllocatorType | None = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
    ) -> None:
        self.D = check_dimension(Checker("CoordinateManager"), "D", D)
        self.minkowski_algorithm = minkowski_algorithm or MinkowskiAlgorithm.DEFAULT
        self._sets: dict[Name, CoordinateSet] = {}
        self._fields: dict[Name, Tensor] = {}
        self._origin: Key | None = None  # forgotten whenever clouds may have been added

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: PerAxis = 1, string_id: str = ""
    ) -> Inserted:
        """The new set's key, the first row at each of its sites, and each given row's site."""
        check = Checker("insert_and_map")
        check.tensor("coordinates", coordinates, POSITIONS, ("N", 1 + self.D))
        stride = per_axis(check, "tensor_stride", tensor_stride, self.D, 0)
        found, firsts, inverse = CoordinateSet.of(check, floored(check, coordinates), stride)
        return self._add(found, string_id), (firsts, inverse)

    def insert_field(self, coordinates: Tensor, tensor_stride: PerAxis = 1, string_id: str = "") -> Key:
        check = Checker("insert_field")
        points = check.tensor("coordinates", coordinates, POSITIONS, ("N", 1 + self.D)).detach()
        name = tuple(per_axis(check, "tensor_stride", tensor_stride, self.D)), string_id
        name = (name[0], self._fresh_id()) if name in self._fields else name
        exact = points.dtype != torch.float64 and (
            points.is_floating_point() or torch.equal(points.float().double(), points.double())
        )
        self._fields[name] = unwrapped(points).to(torch.float32 if exact else torch.float64, copy=True)
        self._origin = None
        return Key(*name)

    def field_to_sparse_insert_and_map(
        self, field_map_key: Key, sparse_tensor_stride: PerAxis, sparse_tensor_string_id: str = ""
    ) -> Inserted:
        """As `insert_and_map`, for the cells that hold a field's points."""
        check = Checker("TensorField.sparse")
        stride = per_axis(check, "tensor_stride", sparse_tensor_stride, self.D)
        found, firsts, inverse = CoordinateSet.of_points(check, self._field(field_map_key), stride)
        return self._add(found, sparse_tensor_string_id), (firsts, inverse)

    def size(self, coordinate_map_key: Key) -> int:
        return len(self._set(coordinate_map_key))

    def get_coordinates(self, coords_key_or_tensor_strides: Key | PerAxis) -> Tensor:
        return self._set(self._key_of(coords_key_or_tensor_strides, self._sets)).coordinates()

    def get_coordinate_field(self, coords_key_or_tensor_strides: Key | PerAxis) -> Tensor:
        return self._field(self._key_of(coords_key_or_tensor_strides, self._fields)).clone()

    def stride(self, coordinate_map_key: Key, stride: PerAxis, string_id: str = "") -> Key:
        """The key of the coarser set, which is made unless that key has one."""
        check, fine = Checker("stride"), self._set(coordinate_map_key)
        coarser = fine.coarser_stride(check, native_axes(per_axis(check, "stride", stride, self.D)))
        name = library_axes(coarser, self.D), string_id or coordinate_map_key.get_key()[1]
        if name not in self._sets:
            self._sets[name] = fine.downsampled(coarser)
        return Key(*name)

    def origin(self) -> Key:
        """The key of the set that has one row for each of the manager's clouds, in ascending order."""
        if self._origin is None:
            self._origin = self._find_origin()
        return self._origin

    origin_field = origin

    def number_of_unique_batch_indices(self) -> int:
        return self.size(self.origin())

    def origin_map(self, key: Key) -> tuple[Tensor, list[Tensor]]:
        """The clouds' ids, and the rows of every id from 0 to the largest."""
        return self._rows_by_cloud(self._set(key).sites.coords[:, 0])

    def origin_field_map(self, key: Key) -> tuple[Tensor, list[Tensor]]:
        return self._rows_by_cloud(self._field(key)[:, 0].round())

    def kernel_map(
        self,
        in_key: Key | PerAxis,
        out_key: Key | PerAxis,
        stride: PerAxis = 1,
        kernel_size: PerAxis = 3,
        dilation: PerAxis = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """For each tap that has pairs, int32 `[2, P]`: their input rows, then their output rows."""
        source, target = (self._set(self._key_of(key, self._sets)) for key in (in_key, out_key))
        generator = KernelGenerator(
            kernel_size, stride, dilation, is_transpose, region_type, region_offset, dimension=self.D
        )
        window = Window.of(generator, pooling=is_pool)
        pairs = source.kernel_map(Checker("kernel_map"), target, window, is_transpose, planned=False)
        rows = torch.stack([pairs.source_rows[pairs.sources], pairs.target_rows[pairs.targets]])
        starts = [0, rows.shape[1]] if window.whole_cell else pairs.tap_starts.tolist()
        return {tap: rows[:, start:end] for tap, (start, end) in enumerate(pairwise(starts)) if start < end}

    get_kernel_map = kernel_map

    def stride_map(self, in_key: Key, stride_key: Key) -> tuple[Tensor, Tensor]:
        """The rows of the finer set that have a cell in the coarser one, and those cells' rows."""
        cells = self._set(stride_key).rows_around(Checker("stride_map"), self.get_coordinates(in_key), 1)
        rows = (cells[:, 0] >= 0).nonzero()[:, 0]
        return rows, cells[rows, 0]

    def union_map(self, in_keys: Sequence[Key], out_key: Key) -> list[Tensor]:
        """Sets `out_key` to the union's. Gives `[2, N]` for each input: its rows, then their places."""
        key, places = self._union(Checker("union_map"), in_keys)
        out_key.set_key(key.get_key())
        parts = places.split([self.size(key) for key in in_keys])
        return [torch.stack([torch.arange(len(part), device=part.device), part]) for part in parts]

    def interpolation_map_weight(self, key: Key, samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each corner that is present: its row, its sample's row, and its weight."""
        return listed(
            *corners_of(Checker("interpolation_map_weight"), self._set(key), samples), samples.dtype
        )

    def __repr__(self) -> str:
        sets = ", ".join(f"{Key(*name)}: {len(found)} rows" for name, found in self._sets.items())
        return f"CoordinateManager({sets})"

    def _set(self, key: Key) -> CoordinateSet:
        return _look_up(self._sets, key)

    def _field(self, key: Key) -> Tensor:
        return _look_up(self._fields, key)

    def _fresh_id(self) -> str:
        """An id that is unused at every stride, since a strided layer passes its input's id on.

        The tables only grow, so their total size never repeats.
        """
        return f"#{len(self._sets) + len(self._fields)}"

    def _add(self, found: CoordinateSet, string_id: str | None = None) -> Key:
        """Stores a set under `string_id`, or under a fresh id if that is None or taken."""
        stride = found.tensor_stride()
        if string_id is None or (stride, string_id) in self._sets:
            string_id = self._fresh_id()
        self._sets[stride, string_id], self._origin = found, None
        return Key(stride, string_id)

    def _strided(self, check: Checker, key: Key, window: Window, expand: bool) -> Key:
        """Where a convolution or a pooling layer goes."""
        if expand:
            fine = self._set(key)
            return self._add(fine.expanded(check, window, fine.coarser_stride(check, window.stride)), "")
        return key if window.stride == ONES else self.stride(key, library_axes(window.stride, self.D))

    def _transposed(self, check: Checker, key: Key, window: Window, expand: bool) -> Key:
        """Where a transposed layer goes: to the set with no id, whichever the input came from."""
        coarse = self._set(key)
        stride = coarse.finer_stride(check, window.stride)
        name = library_axes(stride, self.D), ""
        if name in self._sets and not expand:
            return Key(*name)
        return self._add(coarse.generated(check, window, stride), "")

    def _union(self, check: Checker, keys: Sequence[Key]) -> tuple[Key, Tensor]:
        """The union's key, and the place in it of each row of the first set, then the second, and so on."""
        found, _, places = CoordinateSet.union(check, [self._set(key) for key in keys])
        return self._add(found), places

    def _find_origin(self) -> Key:
        columns = [found.sites.coords[:, 0] for found in self._sets.values()]
        columns += [points[:, 0].round().int() for points in self._fields.values()]
        if not columns:
            raise RuntimeError("origin: the manager has no coordinates")
        ids = torch.cat([column.unique_consecutive() for column in columns]).unique()
        origins, stride = pad(ids[:, None], (0, self.D)), (0,) * self.D
        for name, found in self._sets.items():
            if name[0] == stride and torch.equal(found.coordinates(), origins):
                return Key(*name)
        return self.insert_and_map(origins, stride)[0]

    def _rows_by_cloud(self, batch: Tensor) -> tuple[Tensor, list[Tensor]]:
        ids, batch = self.get_coordinates(self.origin())[:, 0].long(), batch.long()
        counts = batch.bincount(minlength=int(ids[-1]) + 1 if len(ids) else 0)
        return ids, list(batch.argsort(stable=True).split(counts.tolist()))

    def _key_of(self, value: Key | PerAxis, table: dict[Name, Any]) -> Key:
        """A tensor stride stands for the set that has it, or of several the one whose id sorts first."""
        if isinstance(value, Key):
            return value
        stride = tuple(per_axis(Checker("CoordinateManager"), "tensor_stride", value, self.D, 0))
        return Key(stride, min((string_id for own, string_id in table if own == stride), default=""))


def _look_up(table: dict[Name, Any], key: Key) -> Any:
    if not isinstance(key, Key):
        raise Checker("CoordinateManager").type_error("a key", "a CoordinateMapKey", key)
    if key._name not in table:
        raise ValueError(f"CoordinateManager: this manager has no coordinates under {key}")
    return table[key._name]
