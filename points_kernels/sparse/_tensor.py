"""The sparse tensor."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.checks import Checker, Triple
from .._core.dtypes import FLOATS, INTEGERS, POSITIONS
from .._core.torch_internals import assert_all, attribute_key, register_pytree
from ..ops.batch import count_clouds
from ..ops.scatter import REDUCTIONS, scatter
from ..ops.voxelize import PerAxis, voxelize
from ..topology.kernel import Size
from ..topology.sites import Sites
from ._ancestors import Ancestors, joined

_FORMAT_VERSION = 1


class SparseTensor:
    """Features at integer voxel sites. It never changes: every method returns a new tensor.

    `+`, `-` and `*` combine its features with a number, or with those of a tensor on the same sites.

    Args:
        feats: The float `[N, C]` features, with a row for each site.
        coords: The integer `[N, 4]` sites: a batch id, and then x, y and z in units of `stride`. The rows may
            come in any order. They are copied.
        stride: How many of the finest voxels one site spans, as an int or one for each axis.

    Example:
        >>> import torch
        >>> SparseTensor(torch.ones(2, 8), torch.tensor([[0, 1, 2, 3], [0, -4, 0, 0]]))
        SparseTensor(rows=2, channels=8, stride=(1, 1, 1), dtype=torch.float32, device=cpu)
    """

    __module__ = "points_kernels.sparse"  # the name that pickles store

    _feats: Tensor
    _sites: Sites
    _stride: Triple
    _ancestors: Ancestors

    def __init__(self, feats: Tensor, coords: Tensor | Sites, stride: Size = 1) -> None:
        check = Checker("SparseTensor")
        self._feats = check.tensor("feats", feats, FLOATS, ("N", "C"))
        # The drop-in layers pass the sites that they have, and so share their maps.
        given = coords.coords if isinstance(coords, Sites) else coords
        check.tensor("coords", given, INTEGERS, (feats.shape[0], 4))
        self._stride = check.integers("stride", stride, 1)
        self._sites = coords if isinstance(coords, Sites) else Sites.from_coords(check, given)
        self._ancestors = {}

    @staticmethod
    def from_points(
        points: Tensor,
        feats: Tensor,
        voxel_size: PerAxis,
        batch: Tensor | None = None,
        *,
        origin: PerAxis | None = None,
    ) -> tuple["SparseTensor", Tensor]:
        """Puts points into voxels as `voxelize` does, and averages the features in each voxel.

        Args:
            points: The packed `[N, 3]` positions.
            feats: Their float `[N, C]` features.
            voxel_size: The length of a voxel's edge, as a number or one for each axis.
            batch: The `[N]` id of each point's cloud, in ascending order. Without it, all are in cloud 0.
            origin: The position at which voxel (0, 0, 0) starts. By default it is zero.

        Returns:
            The tensor, and each point's row in it. A non-finite point has row -1, so carry results back with
            `gather_operation`, which gives it zeros; plain indexing would give it the last row.
        """
        check = Checker("SparseTensor.from_points")
        check.tensor("points", points, POSITIONS, ("N", 3))
        check.tensor("feats", feats, FLOATS, (points.shape[0], "C"))
        voxels = voxelize(points, voxel_size, batch=batch, origin=origin)
        means = scatter(feats, voxels.inverse, voxels.coords.shape[0])
        return SparseTensor(means, voxels.coords), voxels.inverse

    @property
    def feats(self) -> Tensor:
        """The `[N, C]` features."""
        return self._feats

    @property
    def coords(self) -> Tensor:
        """A fresh copy of the int32 `[N, 4]` sites, so editing it leaves this tensor intact."""
        return self._sites.coords.clone()

    @property
    def stride(self) -> Triple:
        """How many of the finest voxels one site spans along x, y and z."""
        return self._stride

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the features."""
        return self._feats.dtype

    @property
    def device(self) -> torch.device:
        """The device that holds the features and the sites."""
        return self._feats.device

    def with_feats(self, feats: Tensor) -> "SparseTensor":
        """A tensor with other features on the same sites, which shares their kernel maps.

        Args:
            feats: Float features of any width, with a row for each of this tensor's rows.
        """
        check = Checker("SparseTensor.with_feats")
        check.tensor("coords", self._sites.coords, INTEGERS, ("N", 4))
        check.tensor("feats", feats, FLOATS, (self._feats.shape[0], "C"))
        return assemble(feats, self._sites, self._stride, self._ancestors)

    def to(self, *args: Any, **kwargs: Any) -> "SparseTensor":
        """The same tensor on another device, or with features of another dtype.

        Args:
            *args, **kwargs: The arguments of `torch.Tensor.to`. A dtype applies to the features alone.
        """
        feats = self._feats.to(*args, **kwargs)
        if feats.device == self.device:
            return self.with_feats(feats)
        Checker("SparseTensor.to").tensor("feats", feats, FLOATS, ("N", "C"))
        # Coordinates bound for the host are read there at once, so that copy must wait.
        non_blocking = kwargs.get("non_blocking", False) and not feats.is_cpu
        return self._moved(feats, lambda coords: Sites.copy_of(coords, feats.device, non_blocking))

    def pin_memory(self) -> "SparseTensor":
        """A copy in pinned memory. A `DataLoader` with `pin_memory=True` calls this."""
        return self._moved(self._feats.pin_memory(), lambda coords: Sites(coords.pin_memory()))

    def record_stream(self, stream: torch.Stream) -> None:
        """As `Tensor.record_stream`, for the features, coordinates, ancestors and kernel maps.

        Args:
            stream: The stream that is about to use a tensor that was made on another, as by a prefetcher.
        """
        self._feats.record_stream(stream)
        for sites in (self._sites, *self._ancestors.values()):
            for tensor in sites.tensors():
                tensor.record_stream(stream)

    def coalesce(self, reduce: str = "mean") -> "SparseTensor":
        """Merges the rows that share a site, and sorts the sites.

        Args:
            reduce: How to combine their features: `"mean"`, `"sum"`, `"max"` or `"min"`.
        """
        Checker("SparseTensor.coalesce").choice("reduce", reduce, REDUCTIONS)
        distinct, site_of_row = self._sites.merged()
        feats = scatter(self._feats, site_of_row, distinct.coords.shape[0], reduce)
        return assemble(feats, distinct, self._stride, self._ancestors)

    def __add__(self, other: "SparseTensor | float") -> "SparseTensor":
        return self._combined("+", torch.add, other)

    def __sub__(self, other: "SparseTensor | float") -> "SparseTensor":
        return self._combined("-", torch.sub, other)

    def __mul__(self, other: "SparseTensor | float") -> "SparseTensor":
        return self._combined("*", torch.mul, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        rows, channels = self._feats.shape
        return (
            f"SparseTensor(rows={rows}, channels={channels}, stride={self._stride}, dtype={self.dtype},"
            f" device={self.device})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": _FORMAT_VERSION,
            "feats": self._feats,
            "coords": self._sites.coords,
            "stride": self._stride,
            "ancestors": [(stride, sites.coords) for stride, sites in self._ancestors.items()],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") != _FORMAT_VERSION:
            raise ValueError(
                f"SparseTensor: this release reads format version {_FORMAT_VERSION},"
                f" got {state.get('version')}; upgrade points-kernels"
            )
        self._feats, self._stride = state["feats"], state["stride"]
        self._sites = Sites.copy_of(state["coords"])
        self._ancestors = {stride: Sites.copy_of(coords) for stride, coords in state["ancestors"]}

    def _moved(self, feats: Tensor, move: Callable[[Tensor], Sites]) -> "SparseTensor":
        ancestors = {stride: move(sites.coords) for stride, sites in self._ancestors.items()}
        return assemble(feats, move(self._sites.coords), self._stride, ancestors)

    def _combined(self, symbol: str, operation: Callable[..., Tensor], other: object) -> "SparseTensor":
        if isinstance(other, int | float):
            return self.with_feats(operation(self._feats, other))
        if not isinstance(other, SparseTensor):
            return NotImplemented
        check = Checker(f"SparseTensor {symbol}")
        _check_same_sites(check, self, other)
        channels = self._feats.shape[1], other._feats.shape[1]
        if channels[0] != channels[1] and 1 not in channels:
            raise check.error(
                f"the operands must have the same channels, got {channels[0]} and {channels[1]}"
            )
        feats = operation(self._feats, other._feats)
        return assemble(feats, self._sites, self._stride, joined(self._ancestors, other._ancestors))


def assemble(feats: Tensor, sites: Sites, stride: Triple, ancestors: Ancestors) -> SparseTensor:
    """A tensor from parts that are known to fit."""
    tensor = object.__new__(SparseTensor)
    tensor._feats, tensor._sites, tensor._stride, tensor._ancestors = feats, sites, stride, ancestors
    return tensor


def check_sparse(check: Checker, name: str, value: object) -> SparseTensor:
    if not isinstance(value, SparseTensor):
        raise check.type_error(name, "a SparseTensor", value)
    check.tensor(name, value._feats, FLOATS, ("N", "C"))
    return value


def cloud_ids(check: Checker, x: SparseTensor, batch_size: int | None) -> tuple[Tensor, int]:
    """Each row's int64 batch id, and the number of clouds."""
    return x._sites.coords[:, 0].long(), count_clouds(check, x._sites.order().sites[:, 0].long(), batch_size)


def _check_same_sites(check: Checker, first: SparseTensor, other: SparseTensor) -> None:
    if first.stride != other.stride:
        raise check.error(f"the tensors must have the same stride, got {first.stride} and {other.stride}")
    if first._sites is other._sites:
        return
    ours, theirs = first._sites.coords, other._sites.coords
    message = "the tensors must have the same coordinates, in the same order"
    if ours.device != theirs.device:
        raise check.error(f"the tensors must be on one device, got {ours.device} and {theirs.device}")
    if torch.compiler.is_compiling():
        assert_all(ours == theirs, f"{check.op}: {message}")
    elif not torch.equal(ours, theirs):
        raise check.error(f"{message}; got different ones, of {ours.shape[0]} and {theirs.shape[0]} rows")


def cat(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """Joins the channels of several tensors, as a U-Net's skip connection does.

    Args:
        tensors: A list or tuple of tensors that have the same stride, and the same sites in the same order.
    """
    check = Checker("cat")
    if not isinstance(tensors, list | tuple):
        raise check.type_error("tensors", "a list or tuple", tensors)
    if not tensors:
        raise check.error("tensors must hold at least one SparseTensor, got none")
    for index, tensor in enumerate(tensors):
        _check_same_sites(check, tensors[0], check_sparse(check, f"tensors[{index}]", tensor))
    first, ancestors = tensors[0], tensors[0]._ancestors
    for tensor in tensors[1:]:
        ancestors = joined(ancestors, tensor._ancestors)
    feats = torch.cat([tensor.feats for tensor in tensors], dim=1)
    return assemble(feats, first._sites, first._stride, ancestors)


# As a pytree, the leaves are the features, the coordinates and each ancestor's coordinates. A transform may
# put anything in their place, and whatever comes back is copied like any other caller's coordinates.
def _flatten(tensor: SparseTensor) -> tuple[list[Any], tuple[Triple, ...]]:
    sets = tensor._sites, *tensor._ancestors.values()
    coords = [sites.leaf() if isinstance(sites.coords, Tensor) else sites.coords for sites in sets]
    return [tensor._feats, *coords], (tensor._stride, *tensor._ancestors)


def _flatten_with_keys(tensor: SparseTensor) -> tuple[list[tuple[Any, Any]], tuple[Triple, ...]]:
    leaves, strides = _flatten(tensor)
    names = ["feats", "coords", *(f"ancestor_{index}" for index in range(len(strides) - 1))]
    return [(attribute_key(name), leaf) for name, leaf in zip(names, leaves, strict=True)], strides


def _unflatten(leaves: Iterable[Any], strides: tuple[Triple, ...]) -> SparseTensor:
    feats, *coords = leaves
    for leaf in coords:
        if isinstance(leaf, Tensor) and leaf.is_floating_point():  # float16 would turn 3001 into 3000
            raise TypeError(
                f"SparseTensor: coords must stay integers, got {leaf.dtype}. Cast the features alone, with"
                " to(dtype)"
            )
    sites = [Sites.copy_of(leaf) if isinstance(leaf, Tensor) else Sites(leaf) for leaf in coords]
    return assemble(feats, sites[0], strides[0], dict(zip(strides[1:], sites[1:], strict=True)))


register_pytree(
    SparseTensor,
    _flatten,
    _unflatten,
    flatten_with_keys_fn=_flatten_with_keys,
    serialized_type_name="points_kernels.sparse.SparseTensor",
    to_dumpable_context=json.dumps,
    from_dumpable_context=lambda text: tuple(tuple(stride) for stride in json.loads(text)),
)
torch.serialization.add_safe_globals([SparseTensor])
