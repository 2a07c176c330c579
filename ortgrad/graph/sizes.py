"""Arithmetic on sizes that may not be known until the graph runs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Protocol

import sympy
from onnx_ir import Value

from ortgrad.graph import notes
from ortgrad.graph.inference import expression, to_dim, unknown
from ortgrad.graph.values import Dim, symbolic_value


class Emitter(Protocol):
    """The part of a builder that sizes need."""

    def emit(self, op_type: str, *inputs: Any) -> Any: ...


class Symbolic:
    """An integer computed by the graph, with Python's `+ - * // %`.

    A builder accepts one wherever it takes an int, alone or in a list.
    """

    def __init__(self, op: Emitter, value: Value) -> None:
        self.op, self.value = op, value  # The value is int64[1].
        if symbolic_value(value) is None:
            notes.SYMBOLIC_VALUE.set(value, [unknown()])

    @property
    def dim(self) -> Dim:
        elements = symbolic_value(self.value)
        assert elements is not None
        return elements[0]

    def _apply(self, op_type: str, *operands: Size) -> Symbolic:
        if any(isinstance(x, Value) for x in operands):
            return NotImplemented  # Python then calls the value's operator, which gives a tensor.
        return Symbolic(self.op, self.op.emit(op_type, *([size] for size in operands)))

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else self._apply("Add", self, other)

    def __mul__(self, other: Size) -> Size:
        return self if other == 1 else self._apply("Mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Size) -> Size:
        return self if other == 0 else self._apply("Sub", self, other)

    def __rsub__(self, other: Size) -> Size:
        return self._apply("Sub", other, self)

    def __neg__(self) -> Size:
        return 0 - self

    def __mod__(self, other: Size) -> Size:
        return self._apply("Mod", self, other)

    def __rmod__(self, other: Size) -> Size:
        return self._apply("Mod", other, self)

    def __floordiv__(self, other: Size) -> Size:
        return self if other == 1 else self._floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return self._floor_divide(other, self)

    def _floor_divide(self, a: Size, b: Size) -> Size:
        result = self._apply("Div", a - a % b, b)  # Div alone rounds towards zero.
        quotient = expression(dim_of(a)) / expression(dim_of(b))
        notes.SYMBOLIC_VALUE.set(result.value, [to_dim(sympy.floor(quotient))])
        return result

    def __bool__(self) -> bool:
        raise TypeError(
            "this size is not known until the graph runs, so Python cannot branch on it"
        )


Size = int | Symbolic


def dim_of(size: Size) -> Dim:
    return size.dim if isinstance(size, Symbolic) else size


def product(sizes: list[Size]) -> Size:
    return math.prod(sizes)


def maximum(a: Size, b: Size) -> Size:
    return _choose("Max", a, b)


def minimum(a: Size, b: Size) -> Size:
    return _choose("Min", a, b)


def _choose(op_type: str, a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b) if op_type == "Max" else min(a, b)
    return next(size for size in (a, b) if isinstance(size, Symbolic))._apply(op_type, a, b)


def evaluate(expr: sympy.Expr, symbols: Mapping[str, Symbolic]) -> Size | None:
    """Compute a polynomial in `symbols`. Any other expression gives None."""
    if expr.is_Integer:
        return int(expr)
    if expr.is_Symbol:
        return symbols.get(expr.name)
    if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
        operands = [expr.base] * int(expr.exp)
    elif expr.is_Add or expr.is_Mul:
        operands = list(expr.args)
    else:
        return None
    known = [size for term in operands if (size := evaluate(term, symbols)) is not None]
    if len(known) < len(operands):
        return None
    return sum(known) if expr.is_Add else product(known)
