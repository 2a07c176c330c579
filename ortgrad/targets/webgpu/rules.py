"""Rewriting operators into the forms that onnxruntime-ep-webgpu 0.4 has kernels for."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from onnx_ir import DataType, Node

from ortgrad.graph.builder import Builder, type_names
from ortgrad.graph.functions import expand
from ortgrad.graph.inference import BROADCASTING
from ortgrad.graph.values import (
    attribute,
    attributes,
    constant,
    dtype,
    inputs,
    integers,
    is_float,
    opset,
    scalar,
)
from ortgrad.graph.windows import window_of
from ortgrad.ops.pooling import exact_pool
from ortgrad.passes.simplify import Rule
from ortgrad.passes.widening import retype_parameters

_BOOL, _INT32, _INT64, _UINT32 = DataType.BOOL, DataType.INT32, DataType.INT64, DataType.UINT32
INT32_MAX = 2**31 - 1
_FLOAT32_EXACT = 2**24  # float32 holds every integer up to this one.
_MULTIPLIER = 0x7FEB352D  # It is odd, so it spreads a counter over the 32-bit words one to one.

# For each type, the operators that have a kernel for int32 but none for that type.
_NO_KERNEL = {
    _INT64: "ArgMax ArgMin CumSum Flatten GatherND Pad Pow ReduceMax ReduceMin ReduceProd "
    "ScatterElements ScatterND Shape Split Squeeze Transpose Trilu",
    _BOOL: "Concat Equal GatherND Pad ReduceMax ReduceMin ScatterElements ScatterND Shape Split "
    "Squeeze Tile Transpose Trilu",
}


def through_int32(op: Builder, node: Node) -> Any:
    """Compute an int64 or bool node in int32. The device's int64 has only 32 bits anyway."""
    kind = inputs(node, 1)[0] and inputs(node)[0].dtype
    if node.op_type not in _NO_KERNEL.get(kind, "").split():
        return None
    (parameter,) = type_names(node.op_type, opset(node), 1)
    return retype_parameters(op, node, {parameter: _INT32})


def is_wrong_on_device(node: Node) -> bool:
    """Whether the provider would accept the node, and then fail or give a wrong result."""
    if node.op_type in BROADCASTING or node.op_type == "Clip":
        constants = (constant(x) for x in node.inputs if x is not None and x.dtype == _INT64)
        return not all(data is None or fits_int32(data) for data in constants)
    if node.op_type in ("Conv", "ConvTranspose") and len(inputs(node)[1].shape or ()) > 4:
        return node.op_type == "ConvTranspose" or attribute(node, "group", 1) > 1
    if node.op_type == "Resize":  # Its kernel has no antialiasing, and scales the channels wrongly.
        return True
    return node.op_type == "MaxPool" and len(node.outputs) > 1


def fits_int32(data: np.ndarray) -> bool:
    return not data.size or -INT32_MAX - 1 <= data.min() <= data.max() <= INT32_MAX


def _identity(op: Builder, node: Node) -> Any:
    x = inputs(node)[0]
    return op.Cast(x, to=x.dtype) if x.dtype in (_INT64, _BOOL) else None


def _slice(op: Builder, node: Node) -> Any:
    """Slice of integers as a Gather by sliced positions, since the kernel takes only floats."""
    (x, starts, ends, _, steps), axes = inputs(node, 5), integers(node, "axes", 3)
    if x.dtype not in (_INT32, _INT64, _BOOL) or x.shape is None or not isinstance(axes, list):
        return None
    if any(isinstance(n := x.shape[axis], int) and n > _FLOAT32_EXACT for axis in axes):
        return None
    for i, axis in enumerate(axes):
        start, end, step = (v and op.Gather(v, [i]) for v in (starts, ends, steps))
        positions = op.Range(0.0, op.value(op.size(x, axis), DataType.FLOAT), 1.0)
        axis_0 = op.const([0], start.dtype)
        x = op.Gather(x, op.cast(op.Slice(positions, start, end, axis_0, step), _INT32), axis=axis)
    return x


def _comparison(op: Builder, node: Node) -> Any:
    """Compare dropout's random int16 values as int32, since the device has no int16."""
    x, limit = inputs(node)
    cast = x.producer()
    if x.dtype != DataType.INT16 or not cast or cast.op_type != "Cast" or scalar(limit) is None:
        return None
    return op.emit(node.op_type, op.cast(inputs(cast)[0], _INT32), scalar(limit))


def _mod(op: Builder, node: Node) -> Any:
    a, b = inputs(node)
    if not attribute(node, "fmod") and (scalar(b) or 0) > INT32_MAX:
        # A bounds check: a negative index must end up out of range.
        return op.Where(op.Less(a, 0), INT32_MAX, a)
    rest = a - a / b * b
    if attribute(node, "fmod"):
        return rest
    sign = op.Clip(b, -1, 1)
    return op.Where(op.Less(rest * sign, 0), rest + b, rest)


def _log_softmax(op: Builder, node: Node) -> Any:
    x, axes = inputs(node)[0], [attribute(node, "axis", -1)]
    shifted = x - op.ReduceMax(x, axes)
    return shifted - op.Log(op.ReduceSum(op.Exp(shifted), axes))


def _is_nan(op: Builder, node: Node) -> Any:
    """IsNaN without `x == x`, which a shader compiler may assume to be true."""
    return op.Not(op.LessOrEqual(op.Abs(node.inputs[0]), math.inf))


def _is_inf(op: Builder, node: Node) -> Any:
    x, sides = inputs(node)[0], (("detect_positive", math.inf), ("detect_negative", -math.inf))
    tests = [op.Equal(x, end) for name, end in sides if attribute(node, name, 1)]
    return functools.reduce(op.Or, tests) if tests else None


def _sign(op: Builder, node: Node) -> Any:
    x = inputs(node)[0]
    if not is_float(x) and x.dtype not in (_INT32, _INT64):
        return None
    return op.Where(op.Greater(x, 0), 1, op.Where(op.Less(x, 0), -1, x))


def _round(op: Builder, node: Node) -> Any:
    """Round to the nearest integer, with halves going to the even neighbour."""
    low = op.Floor(x := inputs(node)[0])
    part, odd = x - low, low - op.Floor(low * 0.5) * 2
    up = op.Where(op.Equal(part, 0.5), odd, op.cast_like(op.Greater(part, 0.5), x))
    return low + up


def _of_integers(rule: Rule) -> Rule:
    """The rule, applied only to nodes whose first operand is int32 or int64."""
    return lambda op, node: rule(op, node) if inputs(node)[0].dtype in (_INT32, _INT64) else None


def _constant_of_shape(op: Builder, node: Node) -> Any:
    fill = attribute(node, "value")
    data = np.float32(0) if fill is None else fill.numpy().reshape(())
    return op.Expand(op.const(data), node.inputs[0])


def _max_pool(op: Builder, node: Node) -> Any:
    """MaxPool with its indices computed separately, since the kernel fails when asked for them."""
    x, kernel = inputs(node)[0], attribute(node, "kernel_shape")
    if len(node.outputs) < 2 or x.shape is None or attribute(node, "storage_order"):
        return None
    y, window = op.MaxPool(x, **attributes(node)), window_of(op, node, kernel)
    if attribute(node, "ceil_mode"):  # The last windows may overhang.
        window = window._replace(pads=[*window.before, *window.strides])
    return y, exact_pool(op, x, window, op.sizes(y)[2:])[1]


def _dropout(op: Builder, node: Node) -> Any:
    """Remove a Dropout that is not in training mode."""
    x, _, training = inputs(node, 3)
    inactive = training is None or scalar(training) is False
    return (x, op.Expand(op.const(True), op.Shape(x))) if inactive else None


def _random_bits(op: Builder, node: Node) -> Any:
    """RandomBits by a hash that squares, since the CPU's hash needs xor and the device has none.

    Only the top 23 bits vary, so float32 can hold the results.
    """
    key, shape = inputs(node)
    if dtype(node.outputs[0]) != _INT32:
        return None
    count = op.cast(op.ReduceProd(shape, keepdims=0), _INT32)
    x = op.cast(op.Range(0, count, 1), _UINT32) * _MULTIPLIER
    first, second = op.Split(op.cast(key, _UINT32), [1, 1], _outputs=2)
    for word in (first, second, first):
        x = x + word
        x = x + x / 2**16
        x = x * (x + x + 1)  # A permutation of the words, as in RC6.
    top = op.cast(x / 2**9, _INT32) - 2**22
    return op.Reshape(top * 2**9, shape, allowzero=1)


RULES: dict[str, Rule] = {
    "Abs": _of_integers(lambda op, n: op.Max(n.inputs[0], 0 - inputs(n)[0])),
    "ConstantOfShape": _constant_of_shape,
    "Dropout": _dropout,
    "Identity": _identity,
    "IsInf": _is_inf,
    "IsNaN": _is_nan,
    "LogSoftmax": _log_softmax,
    "MaxPool": _max_pool,
    "Mean": lambda op, n: op.Sum(*n.inputs) / len(n.inputs),
    "Mod": _of_integers(_mod),
    "Neg": _of_integers(lambda op, n: 0 - inputs(n)[0]),
    "Or": lambda op, n: op.Not(op.And(*map(op.Not, n.inputs))),
    "RandomBits": _random_bits,
    "Round": _round,
    "Sign": _sign,
    "Size": lambda op, n: op.ReduceProd(op.Shape(n.inputs[0]), keepdims=0),
    "Slice": _slice,
    "Sum": lambda op, n: functools.reduce(op.Add, n.inputs),
    "Xor": lambda op, n: op.Not(op.Equal(*n.inputs)),
    **dict.fromkeys(("Greater", "GreaterOrEqual", "Less", "LessOrEqual"), _comparison),
    **dict.fromkeys(("Celu", "Selu", "Shrink", "Softsign", "MeanVarianceNormalization"), expand),
}
