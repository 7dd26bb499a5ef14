"""Reading point-cloud files into tensors."""

from ._read import read_points
from ._scan import Scan

__all__ = ["Scan", "read_points"]
