"""Reading point-cloud files into tensors, writing them, and a generated scan to try things on."""

from ._read import read_points
from ._scan import Scan
from ._street import Street, street_scene
from ._write import write_points

__all__ = ["Scan", "Street", "read_points", "street_scene", "write_points"]
