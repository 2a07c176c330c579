"""Matrix products that skip the rows that nothing reads, such as padding and ignored labels."""

from __future__ import annotations

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.ops.activations import log_softmax_grad
from ortgrad.ops.indexing import spread
from ortgrad.ops.routing import keep_where


@operator
def gemm_on_rows(
    op: Builder, a: Value, b: Value, rows: Value, bias: Value | None = None, *, flipped: int
) -> Value:
    """A Gemm that returns only the bias in rows where the boolean column `rows` is false.

    No result may depend on those rows, so the gradient is an ordinary Gemm's. `flipped` is Gemm's
    `transB`.
    """
    y = keep_where(op, op.Gemm(a, b, transB=flipped), rows)
    return y if bias is None else y + bias


@operator
def linear_cross_entropy(
    op: Builder,
    x: Value,
    w: Value,
    classes: Value,
    weights: Value,
    bias: Value | None = None,
    logits: Value | None = None,
    *,
    gradients: list[int],
) -> tuple[Value, ...]:
    """Each row's weighted loss for the logits `x @ w.T + bias`, then gradients of their sum.

    `classes` and `weights` are columns, and a row of weight zero has no loss. `gradients` selects
    the gradients to return: 0 for `x`, 1 for `w`, 2 for the bias. `logits` is optional, and only
    saves a kernel from recomputing them.
    """
    counted = op.Not(op.Equal(weights, 0))
    log_probs = op.LogSoftmax(op.Gemm(x, w, bias, transB=1), axis=1)
    losses = op.GatherElements(log_probs, classes, axis=1) * (signed := -weights)
    results = [op.like(keep_where(op, losses, counted), weights)]
    if gradients:
        d_log_probs = op.like(spread(op, signed, classes, op.shape(log_probs), axis=1), log_probs)
        d_logits = keep_where(op, log_softmax_grad(op, d_log_probs, log_probs, axis=1), counted)
        all_gradients = (
            op.Gemm(d_logits, w),
            op.Gemm(d_logits, x, transA=1),
            op.ReduceSum(d_logits, [0], keepdims=0),
        )
        results += [all_gradients[i] for i in gradients]
    return tuple(results)
