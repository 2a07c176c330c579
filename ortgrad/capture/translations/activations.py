"""Activations. ONNX's attributes and function bodies hold float32 numbers, which float64 avoids."""

from __future__ import annotations

import math
from typing import Any

import torch
from onnx_ir import DataType, Value
from torch import Tensor

from ortgrad.capture.torchlib import adopt
from ortgrad.capture.translations.arithmetic import log1p
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.operators import activations as fused
from ortgrad.graph.operators.flow import keep_where, surrogate, with_slopes
from ortgrad.graph.values import is_float, rank

adopt(aten.relu, promote=1)


@decomposition(aten.gelu.default)
def gelu_in_float64(x: Tensor, approximate: str = "none") -> Any:
    if x.dtype != torch.float64:
        return NotImplemented
    if approximate == "tanh":
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5)))


@translation(aten.gelu.default)
def gelu(op: Translator, x: Value, approximate: str) -> Value:
    return op.Gelu(x, approximate=approximate)


@translation(aten.silu.default)
def silu(op: Translator, x: Value) -> Value:
    return fused.silu(op, *op.promote(x))


@decomposition(aten.mish.default)
def mish_in_float64(x: Tensor) -> Any:
    return x * torch.tanh(-aten.log_sigmoid(-x)) if x.dtype == torch.float64 else NotImplemented


@translation(aten.mish.default)
def mish(op: Translator, x: Value) -> Value:
    return op.Mish(*op.promote(x))


@translation(aten.leaky_relu.default)
def leaky_relu(op: Translator, x: Value, slope: float) -> Value:
    (x,) = op.promote(x)
    if x.dtype == DataType.DOUBLE:
        return op.Where(op.Greater(x, 0), x, op.Mul(x, slope))
    return op.LeakyRelu(x, alpha=slope)


@translation(aten.rrelu.default)
def rrelu(op: Translator, x: Value, low: float, high: float, training: bool, _: Any) -> Value:
    if training:
        raise UnsupportedError("how many random numbers it draws depends on the data")
    return leaky_relu(op, x, (low + high) / 2)


@decomposition(aten.rrelu_.default)
def rrelu_in_place(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.copy_(aten.rrelu(x, *args, **kwargs))


@decomposition(aten.elu.default)
def unusual_elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    if x.dtype != torch.float64 and input_scale > 0:
        return NotImplemented
    positive = x > 0
    curve = torch.expm1(x.masked_fill(positive, 0) * input_scale) * (alpha * scale)
    return torch.where(positive, x * scale, curve)


@translation(aten.elu.default)
def elu(op: Translator, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    (x,) = op.promote(x)
    y = op.Elu(op.Mul(x, input_scale), alpha=alpha * input_scale)
    return op.Mul(y, scale / input_scale)


@decomposition(aten.celu.default)
def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return aten.elu(x, alpha, 1, 1 / alpha)


@translation(aten._prelu_kernel.default)
def prelu(op: Translator, x: Value, slope: Value) -> Value:
    x, slope = op.promote(x, slope)
    if x.dtype == DataType.DOUBLE:
        return op.Where(op.Greater(x, 0), x, op.Mul(x, slope))
    return op.PRelu(x, slope)


@translation(aten.hardswish.default)
def hardswish(op: Translator, x: Value) -> Value:
    (x,) = op.promote(x)
    return op.Mul(x, hardsigmoid(op, x)) if x.dtype == DataType.DOUBLE else op.HardSwish(x)


@translation(aten.hardsigmoid.default)
def hardsigmoid(op: Translator, x: Value) -> Value:
    return op.Div(hardtanh(op, op.Add(*op.promote(x, 3)), 0, 6), 6)


@translation(aten.hardtanh.default)
def hardtanh(op: Translator, x: Value, low: float, high: float) -> Value:
    """Unlike `clamp`, it has no gradient at its bounds. `relu6` is one of these."""
    (x,) = op.promote(x)
    y = op.Clip(x, low, high)
    outside = op.Or(op.LessOrEqual(x, low), op.GreaterOrEqual(x, high))
    return surrogate(op, y, keep_where(op, x, op.Not(outside))) if is_float(x) else y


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
    return surrogate(op, op.Sub(x, op.Clip(x, -limit, limit)), hardshrink(op, x, limit))


def _softplus(op: Translator, x: Value) -> Value:
    if x.dtype != DataType.DOUBLE:
        return op.Softplus(x)
    y = op.Add(op.Max(x, 0), log1p(op, op.Exp(op.Neg(op.Abs(x)))))
    return with_slopes(op, y, x, op.Sigmoid(x))


@translation(aten.softplus.default)
def softplus(op: Translator, x: Value, beta: float, limit: float) -> Value:
    (x,) = op.promote(x)
    scaled = op.Mul(x, beta)
    return op.Where(op.Greater(scaled, limit), x, op.Div(_softplus(op, scaled), beta))


@translation(aten.log_sigmoid.default)
def log_sigmoid(op: Translator, x: Value) -> Value:
    return op.Neg(_softplus(op, op.Neg(*op.promote(x))))


@translation(aten.glu.default)
def glu(op: Translator, x: Value, dim: int) -> Value:
    half = op.size(x, dim) // 2
    a, gate = op.Split(*op.promote(x), [half, half], axis=dim, _outputs=2)
    return op.Mul(a, op.Sigmoid(gate))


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
    """Zeros where every element is minus infinity."""
    empty = (x == -math.inf).all(dim, keepdim=True)
    return torch.softmax(x.masked_fill(empty, 0), dim, dtype=dtype).masked_fill(empty, 0)
