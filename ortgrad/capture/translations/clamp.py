"""`clamp`, `fmax` and `fmin`.

PyTorch 2.14 changed which operand gets the gradient at a tie, and releases also differ at NaN. So
the derivatives are read from the installed release, by running it on small examples.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx_ir import DataType, Value

from ortgrad.capture.modes import outside_capture
from ortgrad.capture.translator import Translator, aten, translation
from ortgrad.graph.values import is_float
from ortgrad.ops.elementary import is_nan
from ortgrad.ops.routing import keep_where, straight_through

Function = Callable[..., torch.Tensor]
NAN_RANK = 3  # An operand's rank is the number of operands below it, or this if it is NaN.


@functools.cache
def eager_slopes(function: Function, count: int) -> np.ndarray:
    """A table of eager's derivatives, indexed by the operand and then by every operand's rank."""
    cases = np.array(list(itertools.product([*range(count), math.nan], repeat=count))).T

    def run_eager() -> list[np.ndarray]:
        operands = [torch.tensor(values, requires_grad=True) for values in cases]
        return [slope.numpy() for slope in torch.autograd.grad(function(*operands).sum(), operands)]

    ranks = np.where(np.isnan(cases), NAN_RANK, (cases[:, None] > cases).sum(1))
    table = np.zeros((count, *[NAN_RANK + 1] * count))
    table[:, *ranks] = outside_capture(run_eager)
    return table


def _as_in_eager(op: Translator, y: Value, function: Function, *operands: Value) -> Value:
    """`y`, with the gradient of `function`, which must depend only on its operands' order."""
    if not is_float(y):
        return y
    ranks = []
    for i, x in enumerate(operands):
        others = operands[:i] + operands[i + 1 :]
        flags = [op.cast(op.Greater(x, other), DataType.INT64) for other in others]
        ranks.append(op.Where(is_nan(op, x), NAN_RANK, functools.reduce(op.Add, flags)))
    case = functools.reduce(lambda high, low: high * (NAN_RANK + 1) + low, ranks)
    terms = []
    for x, table in zip(operands, eager_slopes(function, len(operands)), strict=True):
        slope = op.Gather(op.const(table.ravel(), y.dtype), case)
        terms.append(keep_where(op, x * slope, op.Greater(slope, 0)))
    return straight_through(op, y, op.Sum(*terms))


@translation(aten.fmax.default)
def fmax(op: Translator, a: Value, b: Value, larger: bool = True) -> Value:
    """Unlike `maximum`, it ignores an operand that is NaN."""
    a, b = op.promote(a, b)
    wins = op.GreaterOrEqual(a, b) if larger else op.LessOrEqual(a, b)
    y = op.Where(op.Or(wins, is_nan(op, b)), a, b)
    return _as_in_eager(op, y, torch.fmax if larger else torch.fmin, a, b)


translation(aten.fmin.default)(functools.partial(fmax, larger=False))


def _clamped(op: Translator, x: Value, low: Value | None, high: Value | None) -> Value:
    # Clip with one bound makes an infinity finite in ONNX Runtime 1.22 and 1.32.
    y = x if low is None else op.Max(x, low)
    return y if high is None else op.Min(y, high)


@translation(aten.clamp.Tensor)
def clamp_by_tensors(op: Translator, x: Value, low: Any, high: Any) -> Value:
    x, low, high = op.promote(x, low, high)
    function = torch.clamp_max if low is None else torch.clamp
    return _as_in_eager(op, _clamped(op, x, low, high), function, *filter(None, (x, low, high)))


@translation(aten.clamp.default)
def clamp_by_numbers(op: Translator, x: Value, low: Any, high: Any) -> Value:
    x, low, high = op.promote(x, low, high)
    y = _clamped(op, x, low, high)
    if not is_float(y):
        return y
    less = op.LessOrEqual if eager_slopes(_at_least_zero, 1)[0, 0] else op.Less
    inside = [less(a, b) for a, b in ((low, x), (x, high)) if a and b]
    return straight_through(op, y, keep_where(op, x, functools.reduce(op.And, inside)))


def _at_least_zero(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(min=0)


for _overload, _clamp in {"default": clamp_by_numbers, "Tensor": clamp_by_tensors}.items():
    translation(getattr(aten.clamp_min, _overload))(functools.partial(_clamp, high=None))
    translation(getattr(aten.clamp_max, _overload))(
        lambda op, x, high, clamp=_clamp: clamp(op, x, None, high)
    )
