"""Guarding ONNX Runtime's CPU kernels for LSTM and GRU, which can turn a NaN into a number."""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import DataType, Node

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import as_tuple, expand
from ortgrad.graph.values import attributes, inputs, is_float
from ortgrad.ops.blocked_sums import unblocked_square_sum
from ortgrad.passes.lower import final


def guarded_layer(op: Builder, node: Node) -> Any:
    """An If that runs the kernel when all operands are finite, and the standard body otherwise."""
    operands, count = inputs(node), len(node.outputs)
    if operands[0].dtype != DataType.FLOAT:
        return None
    quick, exact = op.subgraph(), op.subgraph()
    kernel = as_tuple(quick.emit(node.op_type, *operands, _outputs=count, **attributes(node)))
    final(kernel[0])
    total = op.Sum(*(unblocked_square_sum(op, x) for x in operands if x and is_float(x)))
    return op.If(
        op.Less(total, math.inf),
        then_branch=quick.finish(*kernel),
        else_branch=exact.finish(*as_tuple(expand(exact, node))[:count]),
        _outputs=count,
    )
