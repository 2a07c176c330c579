"""Bodies for products and convolutions fused with a transpose, a sum or an activation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx_ir import Value

from ortgrad.gradients.contrib.bodies import fused, of_rank, refuse
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import rank

# The activations that the optimizer fuses, each with the names of its parameters.
_ACTIVATIONS = {
    "Elu": ["alpha"], "HardSigmoid": ["alpha", "beta"], "HardSwish": [], "LeakyRelu": ["alpha"],
    "Relu": [], "Selu": ["alpha", "gamma"], "Sigmoid": [], "Softplus": [], "Softsign": [],
    "Tanh": [], "ThresholdedRelu": ["alpha"],
}  # fmt: skip


def _activated(op: Builder, x: Value, name: str, **parameters: Any) -> Value:
    if not name:
        return x
    refuse(**{f"activation {name!r}": name not in _ACTIVATIONS})
    settings: dict[str, Any] = {key: parameters.get(key) for key in _ACTIVATIONS[name]}
    return op.emit(name, x, **settings)


@fused("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    op: Builder,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    y = op.MatMul(_arranged(op, a, transA, transBatchA), _arranged(op, b, transB, transBatchB))
    return y if alpha == 1 else y * alpha


def _arranged(op: Builder, x: Value, transpose: int, rows_first: int) -> Value:
    """Apply `transA` and `transBatchA`. With the latter, the row axis precedes the batch axes."""
    if not (transpose or rows_first) or rank(x) < 2:
        return x
    *batch, last = range(rank(x))
    rows = batch.pop(0 if rows_first else -1)
    return op.Transpose(x, perm=[*batch, last, rows] if transpose else [*batch, rows, last])


@fused("FusedGemm")
def fused_gemm(
    op: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    y = op.Gemm(
        of_rank(a, 2), of_rank(b, 2), c, alpha=alpha, beta=beta, transA=transA, transB=transB
    )
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(op, y, activation, **parameters)


@fused("GemmFastGelu")
def gemm_fast_gelu(op: Builder, x: Value, w: Value, bias: Value | None = None) -> Value:
    y = op.MatMul(x, w)
    return op.Gelu(y if bias is None else op.like(y + bias, y), approximate="tanh")


@fused("FusedConv")
def fused_conv(
    op: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str | None = None,
    dilations: list[int] | None = None,
    group: int | None = None,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    window = {
        "dilations": dilations,
        "kernel_shape": kernel_shape,
        "pads": pads,
        "strides": strides,
    }
    y = op.Conv(of_rank(x, rank(w)), w, bias, auto_pad=auto_pad, group=group, **window)
    y = y if skip is None else y + op.reshape_like(skip, y)
    if activation == "Clip":
        return op.Clip(y, *activation_params)
    names = _ACTIVATIONS.get(activation, [])
    return _activated(op, y, activation, **dict(zip(names, activation_params, strict=False)))


@fused("NhwcConv")
def channels_last_conv(
    op: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str | None = None,
    dilations: list[int] | None = None,
    group: int | None = None,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    window: dict[str, Any]
    window = {
        "dilations": dilations,
        "kernel_shape": kernel_shape,
        "pads": pads,
        "strides": strides,
    }
    last = rank(w) - 1
    x, w = (op.Transpose(v, perm=[0, last, *range(1, last)]) for v in (of_rank(x, rank(w)), w))
    y = op.Conv(x, w, bias, auto_pad=auto_pad, group=group, **window)
    return op.Transpose(y, perm=[0, *range(2, last + 1), 1])
