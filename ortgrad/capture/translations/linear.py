"""Matrix products and attention."""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import DataType, Value

from ortgrad.capture.torchlib import adopt
from ortgrad.capture.translations.random import drop
from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.graph.operators.flow import keep_where
from ortgrad.graph.operators.norms import widen
from ortgrad.graph.sizes import product
from ortgrad.graph.values import rank

adopt(aten.mm.default, aten.bmm.default, aten.mv, aten.dot, aten.matmul)


@translation(aten.linear.default)
def linear(op: Translator, x: Value, weight: Value, bias: Value | None) -> Value:
    if rank(weight) != 2 or (bias is not None and rank(bias) > 1):
        y = op.MatMul(x, op.Transpose(weight))
        return y if bias is None else op.Add(y, bias)
    *batch, width = op.sizes(x)
    y = op.Gemm(op.reshape(x, [product(batch), width]), weight, bias, transB=1)
    return op.reshape(y, op.result_sizes)


@translation(aten.addmm.default)
def addmm(op: Translator, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    return op.Gemm(a, b, bias) if alpha == beta == 1 else baddbmm(op, bias, a, b, beta, alpha)


@translation(aten.baddbmm.default, aten.addmv.default)
def baddbmm(op: Translator, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    # With beta 0, PyTorch ignores even a NaN in the bias, which is often uninitialised.
    offset = keep_where(op, bias, op.const(False)) if beta == 0 else op.Mul(bias, beta)
    return op.Add(op.Mul(op.MatMul(a, b), alpha), offset)


@translation(aten.scaled_dot_product_attention.default)
def attention(
    op: Translator,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Value:
    query, key, value = (widen(op, x) for x in (query, key, value))
    if enable_gqa:
        key, value = (_repeat_heads(op, x, query) for x in (key, value))
    width, last = op.size(query, -1), rank(key) - 1
    if scale is None and isinstance(width, int):
        scale = 1 / math.sqrt(max(width, 1))
    factor = op.Reciprocal(op.Sqrt(op.cast_like(width, query))) if scale is None else scale
    scores = op.MatMul(query, op.Transpose(key, perm=[*range(last - 1), last, last - 1]))
    scores = op.Mul(scores, factor)
    attends = None
    if causal:
        future = op.full([op.size(query, -2), op.size(key, -2)], -math.inf, scores.dtype)
        scores = op.Add(scores, op.Trilu(future, 1))
    if mask is not None:
        bias, attends = _bias(op, mask, scores)
        scores = op.Add(scores, bias)
    weights = op.Softmax(scores, axis=-1)
    if dropout:
        weights = drop(op, weights, dropout, (*op.result.shape[:-1], op.arguments[1].shape[-2]))
    y = op.MatMul(weights, value)
    return y if attends is None else op.Mul(y, op.cast_like(attends, y))


def _bias(op: Translator, mask: Value, scores: Value) -> tuple[Value, Value]:
    """A mask as a term to add, and which of its rows attend to anything.

    PyTorch gives zeros for a row that is wholly masked, where Softmax would give NaN.
    """
    if mask.dtype == DataType.BOOL:
        allowed, bias = mask, op.Where(mask, op.cast_like(0, scores), -math.inf)
    else:
        bias = op.cast_like(mask, scores)
        allowed = op.Not(op.Equal(bias, -math.inf))
    attends = op.Greater(op.ReduceSum(op.cast_like(allowed, scores), [-1]), 0)
    return op.Where(attends, bias, 0), attends


def _repeat_heads(op: Translator, x: Value, query: Value) -> Value:
    *batch, heads, length, width = op.sizes(x)
    wanted = op.size(query, -3)
    grouped = op.Expand(op.Unsqueeze(x, [-3]), [*batch, heads, wanted // heads, length, width])
    return op.reshape(grouped, [*batch, wanted, length, width])
