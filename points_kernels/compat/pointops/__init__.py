"""Pointcept's pointops: packed `[N, 3]` points, with the end of each cloud as its offset."""

from .._aliases import bind_aliases
from .._common.left_out import left_out
from ._attention import aggregation, attention_fusion_step, attention_relation_step, subtraction
from ._grouping import (
    ball_query_and_group,
    grouping,
    grouping2,
    interpolation,
    interpolation2,
    knn_query_and_group,
    query_and_group,
)
from ._offsets import batch2offset, offset2batch
from ._search import ball_query, farthest_point_sampling, knn_query, random_ball_query

_OLDER = "it belongs to the first Point Transformer's library. Pointcept's has"
furthestsampling = left_out("pointops.furthestsampling", f"{_OLDER} farthest_point_sampling")
knnquery = left_out("pointops.knnquery", f"{_OLDER} knn_query")
queryandgroup = left_out("pointops.queryandgroup", f"{_OLDER} query_and_group")

__all__ = [
    "aggregation",
    "attention_fusion_step",
    "attention_relation_step",
    "ball_query",
    "ball_query_and_group",
    "batch2offset",
    "farthest_point_sampling",
    "grouping",
    "grouping2",
    "interpolation",
    "interpolation2",
    "knn_query",
    "knn_query_and_group",
    "offset2batch",
    "query_and_group",
    "random_ball_query",
    "subtraction",
]

bind_aliases("pointops")
