"""Everything in which two torchsparse versions differ, but for their layers' arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..._core.checks import Triple
from .._common.coords import CoordsFormat


@dataclass(frozen=True)
class Dialect:
    tensor_class: type[Any]
    """Results are of this class. Never of a caller's subclass, whose constructor could take anything."""
    batch_first: bool
    divides_coords: bool
    """Whether striding divides the coordinates, or leaves them multiples of the stride."""
    ranges_in_cmaps: bool
    """Whether an entry of `cmaps` is (coords, spatial_range), or the coordinates alone."""
    flat_strided_kernel: bool
    """Whether a strided kernel of size 1 is stored without an axis of taps."""
    caches: Callable[[Any], tuple[dict[Any, Any], dict[Any, Any]]]
    """A tensor's `cmaps` and `kmaps`."""
    with_feats: Callable[[Any, Any], Any]
    """Other features, with a tensor's coordinates and caches."""

    def coords_format(self, stride: Triple) -> CoordsFormat:
        return CoordsFormat(batch_first=self.batch_first, spacing=None if self.divides_coords else stride)


_DIALECTS: list[Dialect] = []


def register(dialect: Dialect) -> Dialect:
    _DIALECTS.append(dialect)
    return dialect


def dialect_of(x: object) -> Dialect:
    for dialect in _DIALECTS:
        if isinstance(x, dialect.tensor_class):
            return dialect
    raise TypeError(f"expected a torchsparse SparseTensor, got {type(x).__module__}.{type(x).__name__}")
