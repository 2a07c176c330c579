"""Letting a model with bfloat16 or 8-bit floats run on the same runtimes once it has gradients."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
from onnx_ir import DataType, Graph, Node, Value

from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import rewrite
from ortgrad.graph.values import is_float
from ortgrad.passes.widening import widen_values

_COMMON = (DataType.FLOAT16, DataType.FLOAT, DataType.DOUBLE)
_ALWAYS_RUN = {"Cast", "CastLike", "Constant", "Identity", "Reshape", "Shape", "Size"}
_PRODUCTS = {"Gemm", "MatMul"}


def narrow_operators(graph: Graph) -> set[str]:
    """The operators that the graph uses in these types, which its runtime must therefore have."""
    op_types = {node.op_type for node in graph.all_nodes() if _has_narrow(node)}
    return op_types | _PRODUCTS if op_types & _PRODUCTS else op_types


def widen_others(op: Builder, kept: set[str]) -> None:
    """Compute operators other than `kept` in float32. ONNX Runtime does that only for float16."""
    for node in op.graph:
        if bodies := walk.subgraphs(node):
            for body in bodies:
                widen_others(Builder(body, op), kept)
        elif node.op_type not in kept | _ALWAYS_RUN and not node.domain and _has_narrow(node):
            rewrite(op, node, _in_float32)


def _is_narrow(value: Value) -> bool:
    return is_float(value) and value.dtype not in _COMMON


def _has_narrow(node: Node) -> bool:
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.type]
    tensors = all(type(value.type) is ir.TensorType for value in values)
    return tensors and any(map(_is_narrow, values))


def _in_float32(op: Builder, node: Node) -> Any:
    if node.op_type != "ConstantOfShape" and not any(x and _is_narrow(x) for x in node.inputs):
        return None  # An attribute sets the result's type, so there is no operand to widen.
    return widen_values(op, node, _is_narrow)
