"""Activations. ONNX's attributes are float32, so the float64 translations avoid them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from onnx_ir import DataType, Value
from torch import Tensor

from ortgrad.capture.torchlib import adopt
from ortgrad.capture.translations.arithmetic import expm1
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.values import is_float, rank
from ortgrad.ops import activations as fused
from ortgrad.ops.routing import keep_where, straight_through, with_slopes

adopt(aten.relu, aten.hardswish, promote=1)


@translation(aten.gelu.default)
def gelu(op: Translator, x: Value, approximate: str) -> Value:
    return op.Gelu(x, approximate=approximate)


@translation(aten.silu.default)
def silu(op: Translator, x: Value) -> Value:
    return fused.silu(op, *op.promote(x))


@translation(aten.mish.default)
def mish(op: Translator, x: Value) -> Value:
    return op.Mish(*op.promote(x))


@translation(aten.leaky_relu.default)
def leaky_relu(op: Translator, x: Value, slope: float) -> Value:
    (x,) = op.promote(x)
    if x.dtype == DataType.DOUBLE:
        return op.Where(op.Greater(x, 0), x, x * slope)
    return op.LeakyRelu(x, alpha=slope)


@translation(aten.rrelu.default)
def rrelu(op: Translator, x: Value, low: float, high: float, training: bool, _: Any) -> Value:
    if training:
        raise UnsupportedError("how many random numbers it draws depends on the data")
    return leaky_relu(op, x, (low + high) / 2)


@decomposition(aten.rrelu_.default)
def rrelu_in_place(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.copy_(aten.rrelu(x, *args, **kwargs))


@translation(aten.elu.default)
def elu(
    op: Translator, x: Value, alpha: float, scale: float, inner: float, rate: float | None = None
) -> Value:
    """`inner` scales the input. If `rate` is given, it replaces `inner` in the derivative."""
    (x,), rate = op.promote(x), rate or inner
    if x.dtype != DataType.DOUBLE and inner > 0:
        return op.Elu(x * inner, alpha=alpha * inner) * (scale / inner)
    positive, low = op.Not(op.LessOrEqual(x, 0)), op.Min(x, 0)
    y = op.Where(positive, x, expm1(op, low * inner) * alpha)
    slope = op.Where(positive, 1, op.Exp(low * rate) * (alpha * rate))
    return with_slopes(op, y, x, slope) * scale


@translation(aten.celu.default)
def celu(op: Translator, x: Value, alpha: float) -> Value:
    """PyTorch's derivative uses `alpha` rounded to float32."""
    return elu(op, x, alpha, 1, 1 / alpha, rate=1 / float(np.float32(alpha)))


@translation(aten._prelu_kernel.default)
def prelu(op: Translator, x: Value, slope: Value) -> Value:
    x, slope = op.promote(x, slope)
    if x.dtype == DataType.DOUBLE:
        return op.Where(op.Greater(x, 0), x, x * slope)
    return op.PRelu(x, slope)


@translation(aten.hardsigmoid.default)
def hardsigmoid(op: Translator, x: Value) -> Value:
    """PyTorch's derivative is 1/6 rounded to float32, even for float64 inputs."""
    (x,) = op.promote(x)
    slope = op.cast_like(op.Less(op.Abs(x), 3), x) * float(np.float32(1 / 6))
    return with_slopes(op, op.Clip(x + 3, 0, 6) / 6, x, slope)


@translation(aten.hardtanh.default)
def hardtanh(op: Translator, x: Value, low: float, high: float) -> Value:
    """Its gradient is zero at the bounds, which `clamp`'s need not be. `relu6` also comes here."""
    (x,) = op.promote(x)
    y = op.Clip(x, low, high)
    outside = op.Or(op.LessOrEqual(x, low), op.GreaterOrEqual(x, high))
    return straight_through(op, y, keep_where(op, x, op.Not(outside))) if is_float(x) else y


@translation(aten.threshold.default)
def threshold(op: Translator, x: Value, limit: float, fill: float) -> Value:
    return op.Where(op.LessOrEqual(x, limit), fill, x)


@translation(aten.hardshrink.default)
def hardshrink(op: Translator, x: Value, limit: float) -> Value:
    (x,) = op.promote(x)
    return keep_where(op, x, op.Not(op.LessOrEqual(op.Abs(x), limit)))


@translation(aten.softshrink.default)
def softshrink(op: Translator, x: Value, limit: float) -> Value:
    (x,) = op.promote(x)
    return straight_through(op, x - op.Clip(x, -limit, limit), hardshrink(op, x, limit))


@translation(aten.softplus.default)
def softplus(op: Translator, x: Value, beta: float, limit: float) -> Value:
    (x,) = op.promote(x)
    scaled = x * beta
    return op.Where(op.Greater(scaled, limit), x, op.Softplus(scaled) / beta)


@translation(aten.log_sigmoid.default)
def log_sigmoid(op: Translator, x: Value) -> Value:
    (x,) = op.promote(x)
    return -op.Softplus(-x)


@translation(aten.glu.default)
def glu(op: Translator, x: Value, dim: int) -> Value:
    half = op.size(x, dim) // 2
    a, gate = op.Split(*op.promote(x), [half, half], axis=dim, _outputs=2)
    return a * op.Sigmoid(gate)


def _softmax(op: Translator, op_type: str, x: Value, dim: int) -> Value:
    (x,) = op.promote(x)
    if rank(x) == 0:
        return op.reshape(op.emit(op_type, op.reshape(x, [1])), [])
    return op.emit(op_type, x, axis=dim % rank(x))


@translation(aten._softmax.default)
def softmax(op: Translator, x: Value, dim: int, half_to_float: bool) -> Value:
    return _softmax(op, "Softmax", x, dim)


@translation(aten._log_softmax.default)
def log_softmax(op: Translator, x: Value, dim: int, half_to_float: bool) -> Value:
    return _softmax(op, "LogSoftmax", x, dim)


@decomposition(aten._safe_softmax.default)
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A softmax that returns zeros for a row whose elements are all -inf."""
    empty = (x == -math.inf).all(dim, keepdim=True)
    return torch.softmax(x.masked_fill(empty, 0), dim, dtype=dtype).masked_fill(empty, 0)


@decomposition(aten._softmax_backward_data.default)
def softmax_backward(dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return y * (dy - (dy * y).sum(dim, keepdim=True))
