"""PyG reads the signature of `neighbor_sample` on import, and turns all of pyg-lib off without it."""

from .._common.left_out import left_out
from ._dispatcher import GRAPH_OPS_REASON

neighbor_sample = left_out("pyg_lib.sampler.neighbor_sample", GRAPH_OPS_REASON)
hetero_neighbor_sample = left_out("pyg_lib.sampler.hetero_neighbor_sample", GRAPH_OPS_REASON)
random_walk = left_out("pyg_lib.sampler.random_walk", GRAPH_OPS_REASON)
subgraph = left_out("pyg_lib.sampler.subgraph", GRAPH_OPS_REASON)
