"""The CTC loss. Its lengths are graph inputs, so new lengths need no new graph."""

from __future__ import annotations

import functools

from onnx_ir import DataType, Value

from ortgrad.capture.translations.losses import NONE, SUM
from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.checks import require
from ortgrad.graph.values import rank
from ortgrad.ops.ctc import ctc


@translation(aten.ctc_loss.Tensor, aten.ctc_loss.IntList)
def ctc_loss(
    op: Translator,
    x: Value,
    targets: Value,
    input_lengths: Value | list[int],
    target_lengths: Value | list[int],
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Value:
    if 0 in op.sizes(x):
        raise UnsupportedError("PyTorch refuses empty log probabilities")
    x = x if rank(x) == 3 else op.Unsqueeze(x, [1])
    steps, batch, _ = op.sizes(x)
    durations, lengths = (
        op.reshape(op.cast(op.value(values), DataType.INT64), [batch])
        for values in (input_lengths, target_lengths)
    )
    checks = [op.GreaterOrEqual(values, 0) for values in (durations, lengths)]
    checks.append(op.LessOrEqual(durations, steps))
    if rank(targets) == 2:
        starts = op.arange(batch) * op.size(targets, 1)
        checks.append(op.LessOrEqual(lengths, op.size(targets, 1)))
    else:
        ends = op.like(op.CumSum(lengths, 0), lengths)
        starts = ends - lengths
        checks.append(op.Equal(op.Gather(ends, -1), op.size(targets, 0)))
    lengths = require(op, lengths, functools.reduce(op.And, checks))
    labels = op.cast(op.reshape(targets, [op.numel(targets)]), DataType.INT64)
    # Gather needs an element even if all the targets are empty.
    labels = op.Concat(labels, [blank], axis=0)
    settings = {"blank": blank, "zero_infinity": zero_infinity}
    losses, _ = ctc(op, x, labels, starts, durations, lengths, **settings)
    if reduction == NONE:
        return op.reshape(losses, op.result_sizes)
    if reduction == SUM:
        return op.ReduceSum(losses, keepdims=0)
    return op.ReduceMean(losses / op.cast_like(op.Max(lengths, 1), x), keepdims=0)
