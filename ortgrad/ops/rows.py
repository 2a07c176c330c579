"""Products that leave out the rows that nothing needs."""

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
    """A Gemm that gives only the bias where the column of flags `rows` is false.

    Nothing may depend on those rows, so it has a Gemm's gradient. `flipped` is `transB`.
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
    """Each row's weighted loss under the logits `x @ w.T + bias`, then gradients of their sum.

    `classes` and `weights` are columns, and a row of weight zero has no loss. `gradients` lists
    which are wanted: 0 for `x`, 1 for `w`, 2 for the bias. `logits` only spares a kernel work.
    """
    counts = op.Not(op.Equal(weights, 0))
    logs = op.LogSoftmax(op.Gemm(x, w, bias, transB=1), axis=1)
    losses = op.GatherElements(logs, classes, axis=1) * (signed := -weights)
    results = [op.like(keep_where(op, losses, counts), weights)]
    if gradients:
        picked = op.like(spread(op, signed, classes, op.shape(logs), axis=1), logs)
        slopes = keep_where(op, log_softmax_grad(op, picked, logs, axis=1), counts)
        found = (
            op.Gemm(slopes, w),
            op.Gemm(slopes, x, transA=1),
            op.ReduceSum(slopes, [0], keepdims=0),
        )
        results += [found[i] for i in gradients]
    return tuple(results)
