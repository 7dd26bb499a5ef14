"""Optimises an exported model in linear time.

It stands in for the exporter's own optimiser, which takes minutes on graphs of this size.
"""

from onnx_ir.passes import Sequential, common
from onnxscript import ir, optimizer, rewriter
from onnxscript.rewriter.rules.common import fuse_batchnorm_into_gemm_rule


def tidy(model: ir.Model) -> None:
    Sequential(common.InlinePass(), common.RemoveUnusedNodesPass())(model)
    optimizer.fold_constants(model, onnx_shape_inference=False)
    Sequential(
        rewriter.RewritePass([fuse_batchnorm_into_gemm_rule]),
        common.RemoveUnusedNodesPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    )(model)
