"""Activations and their derivatives, kept whole so that lowering can choose a kernel."""

from __future__ import annotations

import math

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.ops.routing import keep_where


@operator
def relu_grad(op: Builder, dy: Value, y: Value) -> Value:
    return keep_where(op, dy, op.Not(op.Equal(y, 0)))


@operator
def sigmoid_grad(op: Builder, dy: Value, y: Value) -> Value:
    return op.Mul(dy, op.Mul(y, op.Sub(1, y)))


@operator
def tanh_grad(op: Builder, dy: Value, y: Value) -> Value:
    return op.Mul(dy, op.Sub(1, op.Mul(y, y)))


def exact_sigmoid(op: Builder, x: Value) -> Value:
    """The kernels are right to 1e-7 but not in proportion: the CPU's gives 0 from -18 down."""
    return op.Reciprocal(op.Add(op.Exp(op.Neg(x)), 1))


@operator
def gate(op: Builder, x: Value) -> Value:
    """A sigmoid whose error may be absolute rather than relative, as it only scales a term."""
    return op.Sigmoid(x)


@operator
def silu(op: Builder, x: Value) -> Value:
    return op.Mul(x, gate(op, x))


@operator
def silu_grad(op: Builder, dy: Value, x: Value) -> Value:
    share = gate(op, x)
    return op.Mul(dy, op.Add(share, op.Mul(op.Mul(x, share), op.Sub(1, share))))


@operator
def gelu_grad(op: Builder, dy: Value, x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        square = op.Mul(x, x)
        # The gate (1 + tanh(u)) / 2 is sigmoid(2u).
        a = 2 * math.sqrt(2 / math.pi)
        b = a * 0.044715
        share = gate(op, op.Mul(x, op.Add(op.Mul(square, b), a)))
        inner = op.Mul(x, op.Add(op.Mul(square, 3 * b), a))
        return op.Mul(op.Mul(dy, share), op.Add(op.Mul(inner, op.Sub(1, share)), 1))
    scaled = op.Mul(x, math.sqrt(0.5))
    bump = op.Mul(scaled, op.Exp(op.Neg(op.Mul(scaled, scaled))))
    return op.Mul(dy, op.Add(normal_cdf(op, x), op.Mul(bump, 1 / math.sqrt(math.pi))))


def normal_cdf(op: Builder, x: Value) -> Value:
    return op.Add(op.Mul(op.Erf(op.Mul(x, math.sqrt(0.5))), 0.5), 0.5)


@operator
def softmax_grad(op: Builder, dy: Value, y: Value, *, axis: int) -> Value:
    return op.Mul(y, op.Sub(dy, op.ReduceSum(op.Mul(dy, y), [axis])))


@operator
def log_softmax_grad(op: Builder, dy: Value, y: Value, *, axis: int) -> Value:
    return op.Sub(dy, op.Mul(op.Exp(y), op.ReduceSum(dy, [axis])))
