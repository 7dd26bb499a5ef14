"""Sums of tensors whose sites differ."""

import torch

from ...._core.checks import Checker
from ...._core.dtypes import FLOATS, INDICES
from ....ops.scatter import scatter
from ....topology.sites import Sites
from ..._common.coords import CoordsBinding, CoordsFormat
from ..._common.spconv.core import SparseConvTensor, check_alike, on_binding

__all__ = ["sparse_add", "sparse_add_hash_based"]


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum on the sorted union of the sites, with the keyed maps of an input that has all of them."""
    check = Checker("sparse_add")
    first = check_alike(check, tens, widths=True)
    coords_format = CoordsFormat(ndim=len(first.spatial_shape))
    for x in tens:
        check.tensor("features", x.features, FLOATS, ("N", "C"))
        check.tensor("indices", x.indices, INDICES, (len(x.features), 1 + coords_format.ndim))
    coords = coords_format.to_native(torch.cat([x.indices for x in tens]))
    sites, places = Sites.from_coords(check, coords).merged()
    features = scatter(torch.cat([x.features for x in tens]), places, len(sites.coords), "sum")
    out = on_binding(
        first, features, CoordsBinding(coords_format.from_native(sites.coords), coords_format, sites)
    )
    largest = max(tens, key=lambda x: len(x.features))
    out.indice_dict = largest.indice_dict if len(largest.features) == len(features) else {}
    return out


sparse_add_hash_based = sparse_add
