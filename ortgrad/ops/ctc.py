"""Connectionist temporal classification.

A target's *states* are its labels with a blank before, between and after them. Alpha is the log
probability of reaching a state at a time, and beta that of going on from there to the end.
"""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.checks import require
from ortgrad.graph.functions import operator
from ortgrad.graph.loops import scan
from ortgrad.graph.windows import shaped
from ortgrad.ops.indexing import spread
from ortgrad.ops.routing import keep_where
from ortgrad.ops.signals import as_size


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
    """Each sample's loss, and its slopes for `x`, the log probabilities by time, sample and class.

    A target lies in the vector `labels` from its start on. The slopes are PyTorch's, which add
    `exp(x)` to the derivative: a log-softmax takes that out again.
    """
    steps, batch, _ = op.sizes(x)
    count = as_size(op, op.ReduceMax(target_lengths)) * 2 + 1
    states, last = op.arange(count), op.Unsqueeze(target_lengths * 2, [1])
    is_label = op.And(op.Equal(op.Mod(states, 2), 1), op.Less(states, last))
    places = op.Where(is_label, op.Unsqueeze(starts, [1]) + states / 2, 0)
    classes = shaped(op.Where(is_label, op.Gather(labels, places), blank), [batch, count])
    known = op.And(op.GreaterOrEqual(classes, 0), op.Less(classes, op.size(x, 2)))
    classes = require(op, classes, known)
    picks = shaped(op.Expand(classes, [steps, batch, count]), [steps, batch, count])
    real, never = op.LessOrEqual(states, last), op.cast_like(-math.inf, x)
    emitted = op.like(op.Where(real, op.GatherElements(x, picks, axis=2), never), picks)
    live = op.Unsqueeze(op.Less(op.Unsqueeze(op.arange(steps), [1]), input_lengths), [2])

    def sweep(origin: Any, way: int) -> tuple[Value, ...]:
        skips = op.Not(op.Equal(classes, _shifted(op, classes, 2 * way, -1)))

        def step(op: Builder, before: Value, emitted: Value, live: Value) -> list[Value]:
            near, far = (_shifted(op, before, n * way, -math.inf) for n in (1, 2))
            new = _log_sum_exp(op, before, near, op.Where(skips, far, -math.inf)) + emitted
            return [op.like(y, before) for y in (op.Where(live, new, before), new)]

        start = op.expand_like(op.Where(op.Equal(states, origin), 0, never), classes)
        return scan(op, [start], [emitted, live], step, reverse=way < 0)

    (end, alpha), (_, beta) = sweep(0, 1), sweep(last, -1)
    ends = (op.GatherElements(y, last, axis=1) for y in (end, _shifted(op, end, 1, -math.inf)))
    loss = -_log_sum_exp(op, *ends)
    shares = op.Exp(op.Add(alpha, beta) + loss - emitted)
    # At the last time, PyTorch lets a last label that is the blank replace the blank after it.
    doubled = op.Equal(op.GatherElements(_shifted(op, classes, 1, -1), last, axis=1), blank)
    ending = op.Equal(op.Unsqueeze(op.arange(steps), [1]), input_lengths - 1)
    replaced = op.And(op.Unsqueeze(ending, [2]), op.And(doubled, op.Equal(states, last)))
    shares = op.like(keep_where(op, shares, op.And(real, op.Not(replaced))), picks)
    slopes = op.Exp(x) - spread(op, shares, picks, op.shape(x), axis=2)
    slopes = op.Where(op.Less(loss - x, math.inf), slopes, math.nan)
    if zero_infinity:
        finite = op.Not(op.Equal(loss, math.inf))
        loss, live = keep_where(op, loss, finite), op.And(live, finite)
    return [op.reshape(loss, [batch]), op.like(keep_where(op, slopes, live), x)]


def _shifted(op: Builder, x: Value, distance: int, fill: float) -> Value:
    """Each row, moved towards its end."""
    padded = op.Pad(x, [0, max(distance, 0), 0, max(-distance, 0)], op.cast_like(fill, x))
    start, end = (0, -distance) if distance > 0 else (-distance, 2**62)
    return op.like(op.Slice(padded, [start], [end], [1]), x)


def _log_sum_exp(op: Builder, *terms: Value) -> Value:
    top = op.Max(*terms)
    top = op.Where(op.Equal(top, -math.inf), 0, top)
    return op.Log(op.Sum(*(op.Exp(term - top) for term in terms))) + top
