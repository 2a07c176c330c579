"""Gradients of element-wise functions of one input."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnx_ir import DataType, Node, Value

from ortgrad.autodiff.registry import register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import inputs
from ortgrad.ops.elementary import cos

# The input's gradient, from the output's cotangent, the input and the output.
FORMULAS: dict[str, Callable[[Builder, Value, Value, Value], Value]] = {
    "Neg": lambda op, dy, x, y: -dy,
    "Abs": lambda op, dy, x, y: dy * _sign(op, x),
    "Reciprocal": lambda op, dy, x, y: -(dy * (y * y)),
    "Sqrt": lambda op, dy, x, y: dy / (y * 2),
    "Exp": lambda op, dy, x, y: dy * y,
    "Log": lambda op, dy, x, y: dy / x,
    "Expm1": lambda op, dy, x, y: dy * op.Exp(x),
    "Log1p": lambda op, dy, x, y: dy / (x + 1),
    "Erf": lambda op, dy, x, y: dy * (op.Exp(-(x * x)) * (2 / math.sqrt(math.pi))),
    "Sin": lambda op, dy, x, y: dy * (cos(op, x) if x.dtype == DataType.DOUBLE else op.Cos(x)),
    "Cos": lambda op, dy, x, y: -(dy * op.Sin(x)),
    "Tan": lambda op, dy, x, y: dy * (y * y + 1),
    "Asin": lambda op, dy, x, y: dy / op.Sqrt(1 - x * x),
    "Acos": lambda op, dy, x, y: -(dy / op.Sqrt(1 - x * x)),
    "Atan": lambda op, dy, x, y: dy / (x * x + 1),
    "Sinh": lambda op, dy, x, y: dy * op.Cosh(x),
    "Cosh": lambda op, dy, x, y: dy * op.Sinh(x),
    "Asinh": lambda op, dy, x, y: dy / op.Sqrt(x * x + 1),
    "Acosh": lambda op, dy, x, y: dy / op.Sqrt(x * x - 1),
    "Atanh": lambda op, dy, x, y: dy / (1 - x * x),
}


def _sign(op: Builder, x: Value) -> Value:
    """The sign of `x`, with 0 for NaN as in PyTorch. It is several times faster than Sign."""
    return op.cast_like(op.Greater(x, 0), x) - op.cast_like(op.Less(x, 0), x)


def unary(op: Builder, node: Node, dy: Value) -> Value:
    return FORMULAS[node.op_type](op, dy, inputs(node)[0], node.outputs[0])


for _name in FORMULAS:
    register_gradient(_name)(unary)
