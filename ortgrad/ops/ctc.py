"""The connectionist temporal classification (CTC) loss.

A target's *states* are its labels with a blank before, between and after them. Alpha is the log
probability of reaching a state at a given time, and beta is the log probability of continuing from
there to the end.
"""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.checks import require
from ortgrad.graph.functions import operator
from ortgrad.graph.loops import scan
from ortgrad.graph.windows import with_shape
from ortgrad.ops.axis_lengths import as_size
from ortgrad.ops.indexing import in_range, spread
from ortgrad.ops.routing import keep_where


@operator
def ctc(
    op: Builder,
    x: Value,
    labels: Value,
    starts: Value,
    input_lengths: Value,
    target_lengths: Value,
    *,
    blank: int,
    zero_infinity: int,
) -> list[Value]:
    """Each sample's loss, and the loss's derivative with respect to `x`.

    `x` holds log probabilities as [time, batch, classes]. `labels` is a vector of all the targets,
    which begin at `starts`. Like PyTorch's, the derivative has an extra term `exp(x)`, which the
    gradient of a log-softmax cancels.
    """
    steps, batch, _ = op.sizes(x)
    count = as_size(op, op.ReduceMax(target_lengths)) * 2 + 1
    states, last = op.arange(count), op.Unsqueeze(target_lengths * 2, [1])
    is_label = op.And(op.Equal(op.Mod(states, 2), 1), op.Less(states, last))
    positions = op.Where(is_label, op.Unsqueeze(starts, [1]) + states / 2, 0)
    classes = with_shape(op.Where(is_label, op.Gather(labels, positions), blank), [batch, count])
    classes = require(op, classes, in_range(op, classes, op.size(x, 2)))
    indices = with_shape(op.Expand(classes, [steps, batch, count]), [steps, batch, count])
    is_state, log_zero = op.LessOrEqual(states, last), op.cast_like(-math.inf, x)
    emitted = op.like(op.Where(is_state, op.GatherElements(x, indices, axis=2), log_zero), indices)
    running = op.Unsqueeze(op.Less(op.Unsqueeze(op.arange(steps), [1]), input_lengths), [2])

    def sweep(origin: Any, direction: int) -> tuple[Value, ...]:
        may_skip = op.Not(op.Equal(classes, _shifted(op, classes, 2 * direction, -1)))

        def step(op: Builder, previous: Value, emitted: Value, running: Value) -> list[Value]:
            near, far = (_shifted(op, previous, n * direction, -math.inf) for n in (1, 2))
            new = _log_sum_exp(op, previous, near, op.Where(may_skip, far, -math.inf)) + emitted
            return [op.like(y, previous) for y in (op.Where(running, new, previous), new)]

        start = op.expand_like(op.Where(op.Equal(states, origin), 0, log_zero), classes)
        return scan(op, [start], [emitted, running], step, reverse=direction < 0)

    (end, alpha), (_, beta) = sweep(0, 1), sweep(last, -1)
    ends = (op.GatherElements(y, last, axis=1) for y in (end, _shifted(op, end, 1, -math.inf)))
    loss = -_log_sum_exp(op, *ends)
    posteriors = op.Exp(alpha + beta + loss - emitted)
    # If the last label is itself the blank, PyTorch's last time step counts that label in place of
    # the final blank.
    ends_in_blank = op.Equal(op.GatherElements(_shifted(op, classes, 1, -1), last, axis=1), blank)
    is_last_step = op.Equal(op.Unsqueeze(op.arange(steps), [1]), input_lengths - 1)
    replaced = op.And(
        op.Unsqueeze(is_last_step, [2]), op.And(ends_in_blank, op.Equal(states, last))
    )
    posteriors = op.like(keep_where(op, posteriors, op.And(is_state, op.Not(replaced))), indices)
    slopes = op.Exp(x) - spread(op, posteriors, indices, op.shape(x), axis=2)
    slopes = op.Where(op.Less(loss - x, math.inf), slopes, math.nan)
    if zero_infinity:
        finite = op.Not(op.Equal(loss, math.inf))
        loss, running = keep_where(op, loss, finite), op.And(running, finite)
    return [op.reshape(loss, [batch]), op.like(keep_where(op, slopes, running), x)]


def _shifted(op: Builder, x: Value, distance: int, fill: float) -> Value:
    """Each row shifted right by `distance`, or left if that is negative."""
    padded = op.Pad(x, [0, max(distance, 0), 0, max(-distance, 0)], op.cast_like(fill, x))
    start, end = (0, -distance) if distance > 0 else (-distance, 2**62)
    return op.like(op.Slice(padded, [start], [end], [1]), x)


def _log_sum_exp(op: Builder, *terms: Value) -> Value:
    top = op.Max(*terms)
    top = op.Where(op.Equal(top, -math.inf), 0, top)
    return op.Log(op.Sum(*(op.Exp(term - top) for term in terms))) + top
