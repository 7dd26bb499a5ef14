"""Optimises an exported model in linear time.

It stands in for the exporter's own optimiser, which takes minutes on graphs of this size.
"""

from typing import Any

import numpy as np
from onnx_ir.passes import Sequential, common
from onnxscript import ir, optimizer, rewriter
from onnxscript.rewriter import pattern
from onnxscript.rewriter.rules.common import fuse_batchnorm_into_gemm_rule, no_op_transpose_rule

from ._graph import unique_name


class _ScaleAndShift(pattern.RewriteRuleClassBase):
    """Our norms trace as `x * scale + shift`. As one node they take one pass, or fold into a `Gemm`."""

    def pattern(self, op: Any, x: Any, scale: Any, shift: Any) -> Any:
        return op.Add(op.Mul(x, scale), shift)

    def check(self, context: Any, x: Any, scale: Any, shift: Any) -> Any:
        is_matrix = x.dtype == ir.DataType.FLOAT and x.shape is not None and len(x.shape) == 2
        tensors = scale.const_value, shift.const_value
        return is_matrix and all(item is not None and item.shape == x.shape[1:] for item in tensors)

    def rewrite(self, op: Any, x: Any, scale: Any, shift: Any) -> Any:
        mean, variance = (
            op.initializer(ir.tensor(np.full(x.shape[1], value, np.float32)), name=unique_name("moment"))
            for value in (0, 1)
        )
        return op.BatchNormalization(x, scale, shift, mean, variance, epsilon=0.0)


def tidy(model: ir.Model) -> None:
    Sequential(common.InlinePass(), common.RemoveUnusedNodesPass())(model)
    optimizer.fold_constants(model, onnx_shape_inference=False)
    Sequential(
        rewriter.RewritePass([no_op_transpose_rule, _ScaleAndShift.rule()]),
        common.IdentityEliminationPass(),  # the transposes left them between each norm and its `Gemm`
        rewriter.RewritePass([fuse_batchnorm_into_gemm_rule]),
        common.RemoveUnusedNodesPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    )(model)
