"""Reading point-cloud files into tensors, and writing them."""

from ._read import read_points
from ._scan import Scan
from ._write import write_points

__all__ = ["Scan", "read_points", "write_points"]
