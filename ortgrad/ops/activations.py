"""Activations and their gradients, each a single node so that lowering can choose a kernel."""

from __future__ import annotations

import math

from onnx_ir import Value

from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.ops.routing import keep_where


@operator
def relu_grad(op: Builder, dy: Value, y: Value) -> Value:
    return keep_where(op, dy, op.Not(op.Equal(y, 0)))


@operator
def sigmoid_grad(op: Builder, dy: Value, y: Value) -> Value:
    return dy * (y * (1 - y))


@operator
def tanh_grad(op: Builder, dy: Value, y: Value) -> Value:
    return dy * (1 - y * y)


@formula
def exact_sigmoid(op: Builder, x: Value) -> Value:
    """A sigmoid with a small relative error.

    The Sigmoid kernels have only a small absolute error, about 1e-7. On the CPU, ONNX Runtime 1.22
    and 1.32 return 0 for inputs below about -18.
    """
    return op.Reciprocal(op.Exp(-x) + 1)


@operator
def gate(op: Builder, x: Value) -> Value:
    """A sigmoid that only scales another term, so a small absolute error is enough."""
    return op.Sigmoid(x)


@operator
def silu(op: Builder, x: Value) -> Value:
    return x * gate(op, x)


@operator
def silu_grad(op: Builder, dy: Value, x: Value) -> Value:
    sigmoid = gate(op, x)
    return dy * (sigmoid + x * sigmoid * (1 - sigmoid))


@operator
def gelu_grad(op: Builder, dy: Value, x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        square = x * x
        # The gate (1 + tanh(u)) / 2 is sigmoid(2u).
        a = 2 * math.sqrt(2 / math.pi)
        b = a * 0.044715
        sigmoid = gate(op, x * (square * b + a))
        inner = x * (square * (3 * b) + a)
        return dy * sigmoid * (inner * (1 - sigmoid) + 1)
    scaled = x * math.sqrt(0.5)
    bump = scaled * op.Exp(-(scaled * scaled))
    return dy * (normal_cdf(op, x) + bump * (1 / math.sqrt(math.pi)))


def normal_cdf(op: Builder, x: Value) -> Value:
    return op.Erf(x * math.sqrt(0.5)) * 0.5 + 0.5


@operator
def softmax_grad(op: Builder, dy: Value, y: Value, *, axis: int) -> Value:
    return y * (dy - op.ReduceSum(dy * y, [axis]))


@operator
def log_softmax_grad(op: Builder, dy: Value, y: Value, *, axis: int) -> Value:
    return dy - op.Exp(y) * op.ReduceSum(dy, [axis])
