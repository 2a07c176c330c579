"""Standard operators in terms of those that fusion knows, so that each joins its neighbours."""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.values import attribute, attributes, dims, inputs, integers, rank
from ortgrad.graph.windows import entries
from ortgrad.ops.extrema import extremum
from ortgrad.ops.norms import axes_from, inverse_deviation
from ortgrad.passes.simplify import Rule


def is_real(x: Value) -> bool:
    return x.dtype in (DataType.FLOAT, DataType.DOUBLE) and x.shape is not None and 0 not in x.shape


def _softmax(op: Builder, node: Node) -> Any:
    x = inputs(node)[0]
    if not is_real(x):
        return None
    axes = [attribute(node, "axis", -1) % rank(x)]
    shifted = op.Sub(x, extremum(op, x, kind="Max", axes=axes))
    total = op.ReduceSum(weights := op.Exp(shifted), axes)
    if node.op_type == "LogSoftmax":
        return op.Sub(shifted, op.Log(total))
    return op.Mul(weights, op.Reciprocal(total))


def _log_sum_exp(op: Builder, node: Node) -> Any:
    x, axes = inputs(node)[0], integers(node, "axes", 1)
    if not is_real(x) or not isinstance(axes, list) or not axes:
        return None
    top = extremum(op, x, kind="Max", axes=axes)
    top = op.Where(op.Equal(op.Abs(top), math.inf), 0, top)
    y = op.Add(op.Log(op.ReduceSum(op.Exp(op.Sub(x, top)), axes)), top)
    return y if attribute(node, "keepdims", 1) else op.Squeeze(y, axes)


def _layer_normalization(op: Builder, node: Node) -> Any:
    x, scale, bias = inputs(node, 3)
    if not is_real(x) or x.dtype != DataType.FLOAT:
        return None
    axes = axes_from(x, attribute(node, "axis", -1))
    centred = op.Sub(x, mean := op.ReduceMean(x, axes))
    variance = op.ReduceMean(op.Mul(centred, centred), axes)
    inverse = inverse_deviation(op, variance, attribute(node, "epsilon", 1e-5))
    y = op.Mul(op.Mul(centred, inverse), scale)
    return y if bias is None else op.Add(y, bias), mean, inverse


def _norm(op: Builder, node: Node) -> Any:
    (x, axes), settings = inputs(node, 2), attributes(node)
    if not is_real(x):
        return None
    if node.op_type == "ReduceL1":
        return op.ReduceSum(op.Abs(x), axes, **settings)
    return op.Sqrt(op.ReduceSumSquare(x, axes, **settings))


def _insert(op: Builder, node: Node) -> Any:
    """Unlike its body, this needs no slice from a start that varies."""
    (old, new, start), axis = inputs(node), attribute(node, "axis")
    if 0 in dims(new):
        return None
    (first,), size, length = entries(op, start, 1), op.size(old, axis), op.size(new, axis)
    places = op.reshape(op.arange(size), [size, *[1] * (rank(old) - axis - 1)])
    inside = op.And(op.GreaterOrEqual(places, first), op.Less(places, first + length))
    padded = op.like(op.Pad(new, [first, size - first - length], None, [axis]), old)
    return op.Where(inside, padded, old)


RULES: dict[str, Rule] = {
    "Insert": _insert,
    "LayerNormalization": _layer_normalization,
    "LogSoftmax": _softmax,
    "ReduceL1": _norm,
    "ReduceL2": _norm,
    "ReduceLogSumExp": _log_sum_exp,
    "Softmax": _softmax,
}
