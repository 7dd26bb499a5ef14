"""A kernel map as the table that spconv's low-level calls pass around.

The table is int32 `[2, taps, N]`: each tap's input rows, and then its output rows. A tap fills as many slots
as its count says, and the rest hold -1.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ...._core.checks import Checker
from ...._core.dtypes import FLOATS, INDICES
from ....ops.conv import check_in_channels, sparse_conv, weight_grad
from ....ops.gather import take_rows
from ....ops.kernel_map import KernelMap
from ....ops.scatter import scatter
from ....topology.kernel import BoxKernel, Size
from ....topology.sites import Sites
from ..coords import CoordsFormat
from .windows import (
    Axes,
    box_kernel,
    get_conv_output_size,
    get_deconv_output_size,
    per_axis,
    reached_sites,
    window_axes,
)


def find_pairs(
    indices: Tensor,
    spatial_shape: Axes,
    window: tuple[Size, Size, Size, Size],
    out_padding: Size,
    subm: Callable[[BoxKernel], BoxKernel] | None,
    transposed: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output's indices, the table and its counts.

    `window` is a size, stride, padding and dilation. For a submanifold layer, `subm` places that kernel.
    """
    check, ndim = Checker("get_indice_pairs"), len(spatial_shape)
    size, stride, padding, dilation = window_axes(check, ndim, *window)
    kernel = box_kernel(check, size, stride, padding, dilation)
    check.tensor("indices", indices, INDICES, ("N", 1 + ndim))
    coords_format = CoordsFormat(ndim=ndim)
    source = target = Sites.from_coords(check, coords_format.to_native(indices))
    if subm:
        kernel, transposed = subm(kernel), False
    else:
        in_shape = [int(length) for length in spatial_shape]
        if transposed:
            extra = per_axis(check, "out_padding", out_padding, ndim, 0)
            shape = get_deconv_output_size(in_shape, size, stride, padding, dilation, extra)
        else:
            shape = get_conv_output_size(in_shape, size, stride, padding, dilation)
        target = reached_sites(check, source, kernel, in_shape, shape, transposed=transposed)
        indices = coords_format.from_native(target.coords)
    pairs = source.kernel_map(target, kernel, transposed=transposed, planned=False)
    counts = pairs.tap_starts.diff()
    filled = torch.arange(len(source.coords), device=indices.device) < counts[:, None]
    table = pairs.sources.new_full((2, *filled.shape), -1)
    table[0].masked_scatter_(filled, pairs.source_rows.index_select(0, pairs.sources))
    table[1].masked_scatter_(filled, pairs.target_rows.index_select(0, pairs.targets))
    return indices, table, counts.int()


def conv_taps(check: Checker, features: Tensor, filters: Tensor, taps: int) -> Tensor:
    """The first `taps` matrices of a `[*kernel_size, Cin, Cout]` weight. spconv 1.x ignores any others."""
    check.tensor("features", features, FLOATS, ("N", "C"))
    shapes = [(*["K"] * ndim, "Cin", "Cout") for ndim in (1, 2, 3)]
    matrices = check.tensor("weight", filters, FLOATS, *shapes).flatten(0, -3)
    check_in_channels(check, "the weight", matrices.shape[1], "the input", features.shape[1])
    if len(matrices) < taps:
        raise check.error(f"the pairs of its indice_key have {taps} taps, but the weight has {len(matrices)}")
    return matrices if len(matrices) == taps else matrices[:taps]


class RowPairs(NamedTuple):
    """A table without its spare slots."""

    op: str
    sources: Tensor
    targets: Tensor
    tap_starts: Tensor
    inputs: int
    outputs: int
    ascending: bool
    """Whether both rows ascend within each tap, as a `KernelMap` needs. They do between sorted sites."""

    @staticmethod
    def read(
        check: Checker,
        table: Tensor,
        counts: Tensor,
        inputs: int,
        outputs: int,
        *,
        inverse: bool = False,
        own_tap: int | None = None,
    ) -> "RowPairs":
        """`own_tap` joins each row to itself, whatever the table says, as in a submanifold layer."""
        check.tensor("indice_pairs", table, INDICES, (2, "K", "N"))
        lengths = Checker(check.op).tensor("indice_pair_num", counts, INDICES, table.shape[1:2]).tolist()
        if not all(0 <= length <= table.shape[2] for length in lengths):
            raise check.error(f"indice_pair_num must be from 0 to {table.shape[2]}, got {lengths}")
        parts = [table[:, tap, :length] for tap, length in enumerate(lengths)]
        if own_tap is not None:
            parts[own_tap] = _row_numbers(inputs, table).expand(2, -1)
        rows = torch.cat(parts, 1).int()
        starts = torch.tensor([0, *accumulate(part.shape[1] for part in parts)], device=table.device)
        falls = (rows[:, 1:] < rows[:, :-1]).any(0).nonzero() + 1
        ascending = bool(torch.isin(falls, starts).all())
        outputs = check.integer("num_activate_out", outputs, 0)
        return RowPairs(
            check.op, rows[int(inverse)], rows[int(not inverse)], starts, inputs, outputs, ascending
        )

    def reversed(self) -> "RowPairs":
        return self._replace(
            sources=self.targets, targets=self.sources, inputs=self.outputs, outputs=self.inputs
        )

    def convolve(self, features: Tensor, taps: Tensor) -> Tensor:
        if self.ascending:
            return sparse_conv(features, taps, None, self._map(), 1)
        products = sparse_conv(self.at_sources(features), taps, None, self._map(), 1)
        return scatter(products, self.targets, self.outputs, "sum")

    def weight_grad(self, features: Tensor, grad: Tensor) -> Tensor:
        if not self.ascending:
            features, grad = self.at_sources(features), self.reversed().at_sources(grad)
        return weight_grad(features.to(grad.dtype), grad, *self._map().operands(), 1, False)

    def max_pool(self, features: Tensor) -> Tensor:
        """As in spconv 1.x, each maximum starts from zero."""
        return scatter(self.at_sources(features), self.targets, self.outputs, "max").clamp(min=0)

    def at_sources(self, features: Tensor) -> Tensor:
        """A row for each pair."""
        return take_rows(features, self.sources, self.op)

    def _map(self) -> KernelMap:
        """Between the rows if they ascend, and otherwise from a row for each pair to another."""
        if self.ascending:
            rows = _row_numbers(self.inputs, self.sources), _row_numbers(self.outputs, self.sources)
            return KernelMap(self.sources, self.targets, self.tap_starts, *rows)
        each = _row_numbers(len(self.sources), self.sources)
        return KernelMap(each, each, self.tap_starts, each, each)


def _row_numbers(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)
