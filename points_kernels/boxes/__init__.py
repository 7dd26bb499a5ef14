"""Upright 3-D boxes, for detection.

A box is a row `(cx, cy, cz, dx, dy, dz, heading)`: its centre, its full lengths, and an anticlockwise turn
about +z in radians, with `dx` along the heading. One that is not finite, or whose footprint has no area, is
empty: it overlaps nothing and holds nothing.
"""

from ._iou import iou_3d, iou_bev
from ._nms import nms
from ._points import points_in_boxes

__all__ = ["iou_3d", "iou_bev", "nms", "points_in_boxes"]
