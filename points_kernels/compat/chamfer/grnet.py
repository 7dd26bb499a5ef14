"""`gridding`, `gridding_distance` and `cubic_feature_sampling`. PoinTr imports them, whatever the model."""

from .._common.left_out import left_out

forward = backward = rev_forward = rev_backward = left_out(
    "GRNet's gridding",
    "points_kernels.gridding and points_kernels.cubic_feature_sampling do most of its work",
)
