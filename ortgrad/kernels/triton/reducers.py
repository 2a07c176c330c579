"""Reductions along a block's second dimension. Each column accumulates alone until the end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ortgrad.kernels.codegen.language import BITS, I32, I64, Var, where
from ortgrad.kernels.codegen.pointwise import is_nan
from ortgrad.kernels.codegen.reducers import Extreme, FirstExtreme, Reducer, State, Sum
from ortgrad.kernels.triton.kernel import TritonKernel


def empty_state(reducer: Reducer) -> Sequence[tuple[Any, str]]:
    """A sum stays in its own type: most GPUs are slow in float64, and the columns are short."""
    return [(0, reducer.kind)] if isinstance(reducer, Sum) else reducer.start


def added(reducer: Reducer, state: State, element: State) -> State:
    return [state[0] + element[0]] if isinstance(reducer, Sum) else reducer.add(state, element)


def results(k: TritonKernel, reducer: Reducer, state: State) -> State:
    def across(name: str, x: Var) -> Var:
        return k.function_of(name, x.kind, x, 1, "keep_dims=True")

    x = state[0]
    if isinstance(reducer, Sum):
        total = across("sum", x)
        return [
            total if reducer.divisor == 1 else total / k.index(k.size(reducer.divisor)).to(x.kind)
        ]
    assert isinstance(reducer, Extreme)
    # Triton's `max` and `min` skip a NaN.
    has_nan = across("max", is_nan(x).to(I32)) > 0
    best = where(has_nan, math.nan, across("max" if reducer.largest else "min", x))
    if not isinstance(reducer, FirstExtreme):
        return [best]
    place = state[1]
    last = 2 ** (BITS[place.kind] - 1) - 1
    return [across("min", where(x.equals(best) | is_nan(x), place, last)).to(I64), best]
