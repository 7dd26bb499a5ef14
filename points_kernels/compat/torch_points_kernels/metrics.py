from ...ops.instances import instance_iou

__all__ = ["instance_iou"]
