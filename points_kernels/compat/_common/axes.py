"""Arguments that are given once for all spatial axes, or once for each."""

from collections.abc import Sequence
from typing import Any

from ..._core.checks import Checker


def axis_values(check: Checker, name: str, value: Any, ndim: int) -> Sequence[Any]:
    """One value or `ndim` of them, as `ndim`. The caller checks the values themselves."""
    values = value.tolist() if hasattr(value, "tolist") else value
    values = values if isinstance(values, Sequence) else [values] * ndim
    if len(values) != ndim:
        raise check.error(f"{name} must be one value or {ndim}, got {len(values)}")
    return values
