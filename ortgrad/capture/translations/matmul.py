"""Matrix and vector products, and the trace."""

from __future__ import annotations

from typing import Any

import torch
from onnx_ir import Value
from torch import Tensor
from torch.nn import functional

from ortgrad.capture.torchlib import adopt
from ortgrad.capture.translator import Translator, aten, decomposition, translation
from ortgrad.graph.sizes import product
from ortgrad.graph.values import HALF, rank
from ortgrad.ops.routing import keep_where

adopt(aten.mm.default, aten.bmm.default, aten.mv, aten.dot, aten.matmul)


@translation(aten.linear.default)
def linear(op: Translator, x: Value, weight: Value, bias: Value | None) -> Value:
    if rank(weight) != 2 or (bias is not None and rank(bias) > 1):
        y = op.MatMul(x, op.Transpose(weight))
        return y if bias is None else y + bias
    *batch, width = op.sizes(x)
    y = op.Gemm(op.reshape(x, [product(batch), width]), weight, bias, transB=1)
    return op.reshape(y, op.result_sizes)


@translation(aten.addmm.default)
def addmm(op: Translator, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    if a.dtype in HALF and alpha != 0 != beta:  # A single Gemm rounds to half precision only once.
        factors = {name: x for name, x in (("alpha", alpha), ("beta", beta)) if x != 1}
        return op.Gemm(a, b, bias, **factors)
    return op.Gemm(a, b, bias) if alpha == beta == 1 else baddbmm(op, bias, a, b, beta, alpha)


@translation(aten.baddbmm.default, aten.addmv.default)
def baddbmm(op: Translator, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    # With beta 0, PyTorch ignores even a NaN in the bias, which is often uninitialised.
    offset = keep_where(op, bias, op.const(False)) if beta == 0 else bias * beta
    return op.MatMul(a, b) * alpha + offset


@decomposition(aten.bilinear.default)
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, left, right = weight.shape
    partial = functional.linear(b, weight.reshape(outputs * left, right))
    y = (partial.reshape(*b.shape[:-1], outputs, left) * a.unsqueeze(-2)).sum(-1)
    return y if bias is None else y + bias


decomposition(aten.vdot.default)(aten.dot.default)


@decomposition(aten.trace.default)
def trace(x: Tensor) -> Tensor:
    return x.diagonal().sum()


@decomposition(aten.addr.default)
def addr(x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.promote_types(a.dtype, b.dtype))
    x, a, b = x.to(dtype), a.to(dtype), b.to(dtype)
    return torch.addmm(x, a[:, None], b[None], beta=beta, alpha=alpha)


@decomposition(aten.addbmm.default)
def addbmm(x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@decomposition(aten.linalg_cross.default)
def cross(a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    return (a * b.roll(-1, dim) - a.roll(-1, dim) * b).roll(-1, dim)
