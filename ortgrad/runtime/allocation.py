"""Allocating a run's outputs in PyTorch's memory, with shapes computed from its inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import sympy
import torch

from ortgrad.graph.inference import expression
from ortgrad.graph.values import Dim, dtype, symbolic_value

# Where a size is read: an input's position, an index, and whether that indexes data or the shape.
Place = tuple[int, int, bool]
Term = tuple[int, list[int]]  # A coefficient, and the variables that it multiplies.
_NAMES = {ir.DataType.FLOAT: "float32", ir.DataType.DOUBLE: "float64"}


def output_plan(graph: ir.Graph) -> tuple[list[Place], list[Any]]:
    """Where each variable is read, and each output's type and sizes, if they are known."""
    places: dict[sympy.Expr, Place] = {}
    for position, x in enumerate(graph.inputs):
        for in_data, sizes in ((False, x.shape), (True, symbolic_value(x))):
            for i, dim in enumerate(sizes or ()):
                if not isinstance(dim, int) and dim.value is not None:
                    places.setdefault(expression(dim), (position, i, in_data))
    variables: dict[sympy.Expr, int] = {}

    def terms(dim: Dim) -> list[Term] | None:
        """The dimension as a polynomial in the inputs' sizes, or None if it is not one."""
        expr = expression(dim)
        found = []
        for term in [expr] if expr in places else sympy.Add.make_args(expr):
            coefficient, rest = (1, term) if term in places else term.as_coeff_Mul()
            powers = {rest: 1} if rest in places else {} if rest == 1 else rest.as_powers_dict()
            whole = all(sympy.sympify(n).is_Integer for n in (coefficient, *powers.values()))
            if not whole or not all(x in places and n > 0 for x, n in powers.items()):
                return None
            factors = [x for x, n in powers.items() for _ in range(n)]
            found.append(
                (int(coefficient), [variables.setdefault(x, len(variables)) for x in factors])
            )
        return found

    def describe(y: ir.Value) -> Any:
        named = y.shape is not None and not y.shape.has_unknown_dim()
        sizes = list(map(terms, y.shape or ())) if named else [None]
        return None if None in sizes else (_NAMES.get(dtype(y), dtype(y).name.lower()), sizes)

    outputs = list(map(describe, graph.outputs))
    return [places[x] for x in variables], outputs


class Allocator:
    def __init__(self, plan: Any, devices: Sequence[torch.device]) -> None:
        self._places, outputs = plan
        self._devices = devices
        self._layouts = functools.lru_cache(256)(functools.partial(_layouts, outputs))

    def __call__(self, feeds: Any, skip: int = 0) -> list[torch.Tensor | None]:
        """Uninitialised outputs for these OrtValues, with None where the size is not known."""
        values = tuple(
            int(feeds[position].numpy().flat[i]) if in_data else feeds[position].shape()[i]
            for position, i, in_data in self._places
        )
        layouts = [None] * skip + self._layouts(values)[skip:]
        return [
            layout and torch.empty(layout[1], dtype=layout[0], device=device)
            for layout, device in zip(layouts, self._devices, strict=True)
        ]


def _layouts(outputs: list[Any], values: tuple[int, ...]) -> list[Any]:
    def size(terms: list[Term]) -> int:
        return sum(factor * math.prod(values[i] for i in chosen) for factor, chosen in terms)

    return [entry and (getattr(torch, entry[0]), list(map(size, entry[1]))) for entry in outputs]
