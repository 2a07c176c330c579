"""Reductions as accumulator states, which can take in elements and be merged with each other."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.language import F32, F64, I32, I64, Lanes, Mutable, Var, fma, where
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.codegen.pointwise import is_nan, maximum, minimum
from ortgrad.kernels.symbolic.polynomial import Size

State = Sequence[Var]


class Reducer:
    start: Sequence[tuple[Any, str]]  # The initial value and the type of each part of the state.

    def add(self, state: State, element: State) -> State:
        raise NotImplementedError

    def merge(self, a: State, b: State) -> State:
        return self.add(a, b)

    def results(self, k: Kernel, state: State) -> State:
        return state

    def fold(self, start: State, parts: Iterable[State], step: Callable[..., State]) -> State:
        """Fold `parts` into `start` with `add` or `merge`. They may come from a kernel's loop."""
        variables = list(map(Mutable, start))
        for part in parts:
            for variable, new in zip(
                variables, step([variable.value for variable in variables], part), strict=True
            ):
                variable.value = new
        return [variable.value for variable in variables]

    def across_lanes(self, state: State) -> State:
        while (half := state[0].lanes // 2) > 0:
            parts = ([x.shuffle(x, range(i, i + half)) for x in state] for i in (0, half))
            state = self.merge(*parts)
        return [x.lane(0) for x in state]


class Sum(Reducer):
    """Sums float32 in float64, and float64 with a second sum that compensates for rounding."""

    def __init__(self, kind: str, divisor: Size = 1) -> None:
        self.kind, self.divisor = kind, divisor
        self.start = [(0, F64)] * (1 if kind == F32 else 2)

    def add(self, state: State, element: State) -> State:
        x = element[0].to(F64)
        total = state[0] + x
        if self.kind == F32:
            return [total]
        added = total - state[0]
        return [total, sum(element[1:], state[1]) + ((state[0] - (total - added)) + (x - added))]

    def results(self, k: Kernel, state: State) -> State:
        total = state[0]
        if self.kind == F64:
            total = where(abs(total) < math.inf, total + state[1], total)
        if self.divisor != 1:
            total /= k.index(k.size(self.divisor)).to(F64)
        return [total.to(self.kind)]


class Moments(Reducer):
    """Computes the mean and the biased variance of float32 elements, from sums in float64."""

    start = ((0, F64), (0, F64))

    def __init__(self, count: Size) -> None:
        self.count = count

    def add(self, state: State, element: State) -> State:
        x = element[0].to(F64)
        return [state[0] + x, fma(x, x, state[1])]

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0], a[1] + b[1]]

    def results(self, k: Kernel, state: State) -> State:
        mean, square = (total / k.index(k.size(self.count)).to(F64) for total in state)
        variance = square - mean * mean
        return [mean.to(F32), where(variance < 0, 0, variance).to(F32)]


class Extreme(Reducer):
    def __init__(self, kind: str, largest: bool) -> None:
        self.largest, self.start = largest, [(-math.inf if largest else math.inf, kind)]

    def add(self, state: State, element: State) -> State:
        return [(maximum if self.largest else minimum)(*element, *state)]


class FirstExtreme(Extreme):
    """Finds the first extreme or NaN. The results are its position and its value."""

    def __init__(self, kind: str, largest: bool, length: Size) -> None:
        super().__init__(kind, largest)
        self._counter = I32 if isinstance(length, int) and length < 2**31 else I64
        self.start = [*self.start, (0, self._counter)]

    def _beats(self, x: Var, best: Var) -> Var:
        return ~(x <= best if self.largest else x >= best) & ~is_nan(best)

    def add(self, state: State, element: State) -> State:
        wins = self._beats(element[0], state[0])
        return [where(wins, new.to(old.kind), old) for new, old in zip(element, state, strict=True)]

    def merge(self, a: State, b: State) -> State:
        wins = self._beats(b[0], a[0]) | ~self._beats(a[0], b[0]) & (b[1] < a[1])
        return [where(wins, new, old) for new, old in zip(b, a, strict=True)]

    def results(self, k: Kernel, state: State) -> State:
        return [state[1].to(I64), state[0]]


class Accumulator:
    """An array of reduction states in memory."""

    def __init__(self, reducer: Reducer, arrays: Sequence[Pointer]) -> None:
        self.reducer = reducer
        self._arrays = [x.of(kind) for x, (_, kind) in zip(arrays, reducer.start, strict=True)]

    @classmethod
    def on_stack(cls, k: Kernel, reducer: Reducer, count: int) -> Accumulator:
        return cls(reducer, [Pointer.on_stack(k, kind, count) for _, kind in reducer.start])

    def get(self, at: Any, lanes: Lanes) -> State:
        return [(array + at).load(lanes) for array in self._arrays]

    def put(self, at: Any, lanes: Lanes, state: Sequence[Any]) -> None:
        for array, part in zip(self._arrays, state, strict=True):
            (array + at).store(part, lanes)

    def clear(self, at: Any, lanes: Lanes) -> None:
        self.put(at, Lanes(lanes.width), [number for number, _ in self.reducer.start])

    def add(self, at: Any, lanes: Lanes, *element: Var) -> None:
        """Add one element per active lane. The array must be padded to full vectors."""
        unmasked = Lanes(lanes.width)
        old = self.get(at, unmasked)
        new = self.reducer.add(old, element)
        if lanes.mask is not None:
            new = [where(lanes.mask, *pair) for pair in zip(new, old, strict=True)]
        self.put(at, unmasked, new)
