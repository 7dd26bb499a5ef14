"""Markdown tables of times."""

from collections.abc import Sequence

import numpy as np

REHEARSAL = "Job (REHEARSAL: no GPU time)"


def three_digits(value: float) -> str:
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def heading(columns: Sequence[str], rehearsal: bool) -> str:
    """`columns` are those after the job's name."""
    return f"{row(REHEARSAL if rehearsal else 'Job', *columns)}\n|---{'|---:' * len(columns)}|"
