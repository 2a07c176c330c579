"""A graph's shapes as polynomials, and the tensors from which kernels read dynamic sizes."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import sympy
from onnx_ir import DataType, Shape, TensorType, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.inference import expression, to_dim
from ortgrad.graph.values import Dim, symbolic_value
from ortgrad.kernels.symbolic.polynomial import Size, product, terms, variable


class Sizes:
    """The sizes of a graph's values.

    Each dynamic size is taken from the first value that has it, so `learn` must be called in
    topological order.
    """

    def __init__(self) -> None:
        self._known: dict[Dim, Size] = {}
        self._holders: list[Value] = []
        self._dims: list[Dim] = []

    def nested(self) -> Sizes:
        """Return a copy for a subgraph, so that the sizes it learns stay out of the outer graph."""
        inner = copy.copy(self)
        inner._known = dict(self._known)
        return inner

    def learn(self, op: Builder, value: Value) -> None:
        """Give each new size of the value a variable, and a Shape node that is pruned if unused."""
        elements = symbolic_value(value)
        if (
            elements
            and len(elements) == 1
            and value.dtype == DataType.INT64
            and self.size(elements[0]) is None
        ):
            self._define(elements[0], value)
        for axis, dim in enumerate(value.shape or () if type(value.type) is TensorType else ()):
            if self.size(dim) is None and not isinstance(dim, int) and dim.value is not None:
                self._define(dim, _length(op, value, axis))

    def _define(self, dim: Dim, holder: Value) -> None:
        self._known[dim] = variable(len(self._holders))
        self._holders.append(holder)
        self._dims.append(dim)

    def holder(self, number: int) -> Value:
        """Return the int64 tensor whose only element is a variable's value at run time."""
        return self._holders[number]

    def dim(self, number: int) -> Dim:
        """Return the dimension that a variable stands for."""
        return self._dims[number]

    def holders(self, values: Iterable[Value]) -> list[Value]:
        """Return the holders of all variables in the values' shapes and symbolic values."""
        named = {dim for x in values for dim in (*(x.shape or ()), *(symbolic_value(x) or ()))}
        parts = (part for dim in named for part in terms(self.size(dim) or 0))
        return [self._holders[number] for monomial, _ in parts for number in monomial]

    def size(self, dim: Dim) -> Size | None:
        if isinstance(dim, int):
            return dim
        if dim not in self._known and dim.value is not None:
            polynomial = self._evaluate(expression(dim))
            if polynomial is not None:
                self._known[dim] = polynomial
        return self._known.get(dim)

    def _evaluate(self, formula: sympy.Expr) -> Size | None:
        if formula.is_Integer:
            return int(formula)
        if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
            parts = [formula.base] * int(formula.exp)
        elif formula.is_Add or formula.is_Mul:
            parts = list(formula.args)
        else:
            return self._known.get(to_dim(formula))
        sizes: list[Any] = list(map(self._evaluate, parts))
        return None if None in sizes else sum(sizes) if formula.is_Add else product(sizes)

    def knows(self, value: Value) -> bool:
        return value.shape is not None and all(self.size(d) is not None for d in value.shape)

    def shape(self, value: Value) -> list[Size]:
        assert value.shape is not None
        return [self.size(dim) for dim in value.shape]  # type: ignore[misc]

    def count(self, value: Value) -> Size | None:
        return product(self.shape(value)) if self.knows(value) else None


def _length(op: Builder, value: Value, axis: int) -> Value:
    node = op.node("Shape", [value], {"start": axis, "end": axis + 1})
    op.graph.remove(node)
    if (producer := value.producer()) is None:
        op.graph.insert_before(op.graph[0], node)
    else:
        op.graph.insert_after(producer, node)
    node.outputs[0].type, node.outputs[0].shape = TensorType(DataType.INT64), Shape([1])
    return node.outputs[0]
