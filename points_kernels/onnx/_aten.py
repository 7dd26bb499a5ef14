"""Those of torch's ops that our layers use, and that its exporter does not translate."""

from ._arrays import search_sorted, top
from ._graph import INT32, Value, op
from ._guards import NotExportableError


def stable_sort(
    values: Value, *, stable: bool | None = None, dim: int = -1, descending: bool = False
) -> tuple[Value, Value]:
    return top(values, values.size(dim), largest=descending, axis=dim)


def searchsorted(
    keys: Value,
    wanted: Value,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    if len(keys.shape) != 1 or keys.dtype != wanted.dtype:
        raise NotExportableError("this torch.searchsorted", "give it one sequence, of the values' dtype")
    keys = keys if sorter is None else keys.at(sorter)
    places = search_sorted(keys, wanted.reshape(-1), right=right or side == "right")
    places = op.Reshape(places, op.Shape(wanted), allowzero=1)
    return places.to(INT32) if out_int32 else places
