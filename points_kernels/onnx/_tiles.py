"""Groups a search's centres into tiles of near neighbours from one cloud."""

from typing import NamedTuple

from ._arrays import append, arange, columns, full, look_up, positions, run_starts, running_total, sort
from ._graph import INT64, Value, constant, op
from ._guards import NotExportableError

_CURVE_BITS = 8  # an axis
_SPREAD_BITS = [int("00".join(f"{cell:b}"), 2) for cell in range(2**_CURVE_BITS)]


def planes_of(points: Value, caller: str) -> list[Value]:
    """Dense or packed points, as one packed vector for each axis."""
    dims = points.shape[-1]
    if not isinstance(dims, int):
        raise NotExportableError(f"{caller} with a dynamic number of coordinates", "fix the last axis")
    return columns(points.reshape(-1, dims), dims)


def _morton_codes(planes: list[Value]) -> Value:
    """Of the first three axes. They only steer the tiles, so a poor code costs time and nothing else."""
    planes = [plane - op.ReduceMin(append(plane, float("inf"))) for plane in planes[:3]]
    extent = op.ReduceMax(append(op.Max(*planes), 1e-30))
    spread, last, code = constant(_SPREAD_BITS), len(_SPREAD_BITS) - 1, constant(0)
    for plane in planes:
        code = code * 2 + spread.at((plane / extent * last).to(INT64).maximum(0).minimum(last))
    return code


class Tiles(NamedTuple):
    members: Value
    """`[tiles, size]` centres. A cloud's last tile repeats one to fill up."""
    clouds: Value
    """`[tiles]` batch ids."""
    places: Value
    """Where each centre stands in the flattened `members`."""

    @staticmethod
    def of(planes: list[Value], batch: Value, size: int) -> "Tiles":
        count = batch.size()
        starts_cloud = run_starts(batch)
        cloud = running_total(starts_cloud) - 1
        _, order = sort(cloud * 8**_CURVE_BITS + _morton_codes(planes))

        slot = (arange(count) - positions(starts_cloud).at(cloud)) % size
        starts_tile = slot.equals(0)
        firsts = positions(starts_tile)
        lasts = op.Concat(firsts, op.Shape(batch), axis=0).slice(1) - 1
        ranks = (firsts.unsqueeze(1) + list(range(size))).minimum(lasts.unsqueeze(1))
        places = (running_total(starts_tile) - 1) * size + slot
        return Tiles(
            look_up(order, ranks), batch.at(firsts), op.ScatterElements(full(0, INT64, count), order, places)
        )
