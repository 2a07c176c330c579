"""Decomposing operators into those that fusion handles, so that they fuse with their neighbours."""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.values import attribute, attributes, dims, inputs, integers, rank
from ortgrad.graph.windows import as_sizes
from ortgrad.ops.extrema import extremum
from ortgrad.ops.norms import axes_from, inverse_deviation
from ortgrad.passes.simplify import Rule


def is_nonempty_float(x: Value) -> bool:
    """Whether `x` is float32 or float64, of known rank, and has no axis of length 0."""
    return x.dtype in (DataType.FLOAT, DataType.DOUBLE) and x.shape is not None and 0 not in x.shape


def _softmax(op: Builder, node: Node) -> Any:
    x = inputs(node)[0]
    if not is_nonempty_float(x):
        return None
    axes = [attribute(node, "axis", -1) % rank(x)]
    shifted = x - extremum(op, x, kind="Max", axes=axes)
    total = op.ReduceSum(weights := op.Exp(shifted), axes)
    if node.op_type == "LogSoftmax":
        return shifted - op.Log(total)
    return weights * op.Reciprocal(total)


def _log_sum_exp(op: Builder, node: Node) -> Any:
    x, axes = inputs(node)[0], integers(node, "axes", 1)
    if not is_nonempty_float(x) or not isinstance(axes, list) or not axes:
        return None
    top = extremum(op, x, kind="Max", axes=axes)
    top = op.Where(op.Equal(op.Abs(top), math.inf), 0, top)
    y = op.Log(op.ReduceSum(op.Exp(x - top), axes)) + top
    return y if attribute(node, "keepdims", 1) else op.Squeeze(y, axes)


def _layer_normalization(op: Builder, node: Node) -> Any:
    x, scale, bias = inputs(node, 3)
    if not is_nonempty_float(x) or x.dtype != DataType.FLOAT:
        return None
    axes = axes_from(x, attribute(node, "axis", -1))
    mean = op.ReduceMean(x, axes)
    centred = x - mean
    variance = op.ReduceMean(centred * centred, axes)
    inverse = inverse_deviation(op, variance, attribute(node, "epsilon", 1e-5))
    y = centred * inverse * scale
    return y if bias is None else y + bias, mean, inverse


def _norm(op: Builder, node: Node) -> Any:
    (x, axes), settings = inputs(node, 2), attributes(node)
    if not is_nonempty_float(x):
        return None
    if node.op_type == "ReduceL1":
        return op.ReduceSum(op.Abs(x), axes, **settings)
    return op.Sqrt(op.ReduceSumSquare(x, axes, **settings))


def _insert(op: Builder, node: Node) -> Any:
    """Insert as a Pad and a Where. Unlike its body, this needs no Slice with a variable start."""
    (old, new, start), axis = inputs(node), attribute(node, "axis")
    if 0 in dims(new):
        return None
    (first,), size, length = as_sizes(op, start, 1), op.size(old, axis), op.size(new, axis)
    positions = op.reshape(op.arange(size), [size, *[1] * (rank(old) - axis - 1)])
    inside = op.And(op.GreaterOrEqual(positions, first), op.Less(positions, first + length))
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
