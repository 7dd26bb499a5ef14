"""The shape of a kernel and how it moves."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.checks import MAX_ROWS, Checker, Triple
from .._core.torch_internals import is_eager

Size = int | Sequence[int]
ONES = (1, 1, 1)
MAX_TAPS = 2**18  # 64 x 64 x 64


class Geometry(NamedTuple):
    """Tap `t` joins coarse site `c` to fine site `stride * c + dilation * t - padding`."""

    size: Triple
    stride: Triple
    padding: Triple
    dilation: Triple

    @staticmethod
    def checked(check: Checker, size: Size, stride: Size, padding: Size | None, dilation: Size) -> "Geometry":
        # Layers pass the same tuples on every call. Only ints may be looked up, since 1.0 and True equal 1.
        if (
            type(size) is type(stride) is type(padding) is type(dilation) is tuple
            and not torch.compiler.is_compiling()
            and set(map(type, (*size, *stride, *padding, *dilation))) == {int}
        ):
            return _checked_once(check.op, size, stride, padding, dilation)
        return Geometry._parsed(check, size, stride, padding, dilation)

    @staticmethod
    def _parsed(check: Checker, size: Size, stride: Size, padding: Size | None, dilation: Size) -> "Geometry":
        size = check.integers("kernel_size", size, 1)
        stride = check.integers("stride", stride, 1)
        dilation = check.integers("dilation", dilation, 1)
        if size[0] * size[1] * size[2] > MAX_TAPS:
            raise check.error(f"kernel_size must give at most {MAX_TAPS} taps, got {size}")
        spans = dilation[0] * (size[0] - 1), dilation[1] * (size[1] - 1), dilation[2] * (size[2] - 1)
        if max(spans) > MAX_ROWS:
            raise check.error(f"dilation must keep the kernel within int32, got {dilation} for size {size}")
        if padding is None:
            padding = tuple(
                min(span // 2, max(0, span + 1 - step)) for span, step in zip(spans, stride, strict=True)
            )
        return Geometry(size, stride, check.integers("padding", padding, 0), dilation)

    def taps(self) -> int:
        return self.size[0] * self.size[1] * self.size[2]

    def is_centred(self) -> bool:
        """Whether its last tap undoes its first, and so on inwards."""
        axes = zip(self.size, self.padding, self.dilation, strict=True)
        return self.stride == ONES and all(2 * pad == step * (taps - 1) for taps, pad, step in axes)

    def is_pointwise(self) -> bool:
        return self.size == ONES and self.stride == ONES and self.padding == (0, 0, 0)

    def along(self, axis: int) -> "Geometry":
        """The kernel's factor along one axis."""

        def keep(values: Triple, neutral: int) -> Triple:
            x, y, z = (value if index == axis else neutral for index, value in enumerate(values))
            return x, y, z

        return Geometry(keep(self.size, 1), keep(self.stride, 1), keep(self.padding, 0), self.dilation)

    def offsets(self, device: torch.device) -> Tensor:
        """int32 `[taps, 3]`, z fastest, as the weights are stored."""
        if is_eager():  # one small copy, where building them on a GPU would take seven launches
            steps = np.indices(self.size).reshape(3, -1).T * self.dilation - self.padding
            return torch.from_numpy(steps.astype(np.int32, order="C")).to(device, non_blocking=True)
        axes = [
            torch.arange(-pad, step * taps - pad, step, device=device).int()
            for taps, pad, step in zip(self.size, self.padding, self.dilation, strict=True)
        ]
        return torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1).view(-1, 3)


@lru_cache(maxsize=256)
def _checked_once(op: str, size: Size, stride: Size, padding: Size, dilation: Size) -> Geometry:
    return Geometry._parsed(Checker(op), size, stride, padding, dilation)
