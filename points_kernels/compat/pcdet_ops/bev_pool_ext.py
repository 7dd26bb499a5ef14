"""`pcdet.ops.bev_pool.bev_pool_ext`, which must exist for `pcdet.models` to import."""

from .._common.left_out import left_out

_REASON = "it serves only BEVFusion's camera branch"

bev_pool_forward = left_out("bev_pool_ext.bev_pool_forward", _REASON)
bev_pool_backward = left_out("bev_pool_ext.bev_pool_backward", _REASON)
