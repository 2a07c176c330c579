"""Activations."""

from __future__ import annotations

from onnx_ir import Value

from ortgrad.capture.torchlib import adopt
from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.graph.operators import activations as fused
from ortgrad.graph.operators.flow import keep_where, surrogate
from ortgrad.graph.values import is_float, rank

adopt(aten.relu, aten.leaky_relu, aten.hardswish, promote=1)


@translation(aten.gelu.default)
def gelu(op: Translator, x: Value, approximate: str) -> Value:
    return op.Gelu(x, approximate=approximate)


@translation(aten.silu.default)
def silu(op: Translator, x: Value) -> Value:
    return fused.silu(op, *op.promote(x))


@translation(aten.mish.default)
def mish(op: Translator, x: Value) -> Value:
    return op.Mish(*op.promote(x))


@translation(aten.elu.default)
def elu(op: Translator, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    (x,) = op.promote(x)
    y = op.Elu(op.Mul(x, input_scale), alpha=alpha * input_scale)
    return op.Mul(y, scale / input_scale)


@translation(aten.celu.default)
def celu(op: Translator, x: Value, alpha: float) -> Value:
    return op.Celu(*op.promote(x), alpha=alpha)


@translation(aten._prelu_kernel.default)
def prelu(op: Translator, x: Value, slope: Value) -> Value:
    return op.PRelu(*op.promote(x, slope))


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


@translation(aten.softplus.default)
def softplus(op: Translator, x: Value, beta: float, limit: float) -> Value:
    (x,) = op.promote(x)
    scaled = op.Mul(x, beta)
    return op.Where(op.Greater(scaled, limit), x, op.Div(op.Softplus(scaled), beta))


@translation(aten.log_sigmoid.default)
def log_sigmoid(op: Translator, x: Value) -> Value:
    return op.Neg(op.Softplus(op.Neg(*op.promote(x))))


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
