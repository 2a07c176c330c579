"""`multinomial`, with the same random numbers and the same algorithm as eager on the CPU."""

from __future__ import annotations

import math
from typing import Any

import torch
from onnx_ir import DataType, Value

from ortgrad.capture.symbolic import Call, Layout
from ortgrad.capture.translations.random import standard_draw
from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.errors import UnsupportedError
from ortgrad.graph.checks import require
from ortgrad.graph.loops import repeat
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import HALF
from ortgrad.ops.blocked_sums import mark_unblocked
from ortgrad.ops.routing import stop_gradient

_MAX_CATEGORIES = 2**24


@translation(aten.multinomial.default)
def multinomial(op: Translator, p: Value, count: Size, replacement: bool, generator: Any) -> Value:
    layout, samples = Layout.of(op.arguments[0]), op.arguments[1]
    fits = samples > 0 and 0 < layout.shape[-1] <= _MAX_CATEGORIES
    if not (
        fits and layout.dtype.is_floating_point and (replacement or samples <= layout.shape[-1])
    ):
        raise UnsupportedError("PyTorch refuses these arguments")
    p = stop_gradient(op, p)
    p = require(op, p, op.And(op.GreaterOrEqual(p, 0), op.Less(p, math.inf)), "probabilities")
    p = require(op, p, op.Greater(op.ReduceMax(p, [-1]), 0), "probabilities that are not all zero")
    if replacement and samples > 1:
        if p.dtype in HALF or layout.device.type != "cpu":
            raise UnsupportedError("ortgrad follows only its kernel for full precision on the CPU")
        return _search(op, p, standard_draw(op, aten.rand.generator, generator, torch.float64))
    # Draw an exponential waiting time for each category, at rate p. The shortest waits win.
    draw = Call.of(aten.exponential.default, layout.empty(), 1.0, generator=op.generator(generator))
    speeds = p / op.draw(draw, layout)
    return op.TopK(op.cast(speeds, DataType.DOUBLE), [count], axis=-1, _outputs=2)[1]


def _search(op: Translator, p: Value, levels: Value) -> Value:
    """The first category whose cumulative probability reaches each level, by bisection."""
    totals, last = mark_unblocked(op.CumSum(p, -1)), op.size(p, -1) - 1
    cdf = op.cast(totals / op.Gather(totals, [-1], axis=-1), DataType.DOUBLE)

    def halve(op: Any, _: Value, low: Value, high: Value) -> list[Value]:
        middle = (low + high) / 2
        below = op.Less(op.GatherElements(cdf, middle, axis=-1), levels)
        ends = op.Where(below, middle + 1, low), op.Where(below, high, middle)
        return [op.like(end, levels) for end in ends]

    trips = (last if isinstance(last, int) else _MAX_CATEGORIES - 1).bit_length()
    ends = [op.expand_like(op.value(end, DataType.INT64), levels) for end in (0, last)]
    return repeat(op, op.value(trips), ends, halve)[0]
