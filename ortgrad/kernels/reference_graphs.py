"""The standard operators that a kernel replaces, as a small graph to compare the kernel with."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import sympy
from onnx_ir import Graph, Value

from ortgrad.graph import inference, notes, walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.inference import expression
from ortgrad.graph.values import DOMAIN, OPSET, Dim, constant, dims, dtype, symbolic_value, tensor
from ortgrad.kernels.fuser.fusion import Fusion
from ortgrad.kernels.launch import Arguments
from ortgrad.kernels.symbolic.expressions import RandomDraw
from ortgrad.kernels.symbolic.polynomial import estimate
from ortgrad.ops.dropout import SEED_WORDS

# Lengths to try for symbolic sizes, in order. A long one makes a kernel's loop repeat.
_LENGTHS = (4200, 1080, 264, 72, 24, 12, 6, 2)
_SMALL, _HUGE = 2**17, 2**28  # Numbers of elements.


class Sample(NamedTuple):
    """The description of one sample input."""

    dtype: ir.DataType
    shape: list[int]
    data: np.ndarray | None  # Given for a constant or for sizes. Otherwise it is random.
    is_seed: bool


class Body(NamedTuple):
    graph: Graph  # It has only static sizes.
    inputs: list[Sample]  # The kernel's own come first.
    variables: list[int]  # The values of the kernel's symbolic sizes.
    least_length: int  # Of the axes that are indexed by data.
    # Inputs that the kernel also recomputes from other inputs. The graph's last outputs give them.
    derived: list[int]


def sample_bodies(fusion: Fusion, arguments: Arguments) -> Iterator[Body]:
    """Bodies at guessed sizes. Shape inference checks each guess, since not all sizes fit."""
    given = dict.fromkeys(arguments.inputs)
    inlined = {node for part in fusion.parts for member in part for node in member.fused_nodes}
    derived = {x: i for i, x in enumerate(given) if x.producer() in inlined}
    outputs = [*fusion.outputs, *derived]
    needed = walk.ancestors(outputs, _Boundary(fusion.graph, given.keys() - derived))
    nodes = [node for node in fusion.graph if node in needed]
    read = [
        x for node in nodes for x in walk.operands(node) if x in given or x.producer() not in needed
    ]
    given |= dict.fromkeys(x for x in read if constant(x) is None and symbolic_value(x) is None)
    values = [*given, *read, *(y for node in nodes for y in node.outputs)]
    own = list(map(fusion.sizes.dim, arguments.variables))
    named = [*own, *(dim for x in values for dim in (*(x.shape or ()), *(symbolic_value(x) or ())))]
    symbols = sorted(
        {s for d in filter(_is_named, named) for s in expression(d).free_symbols}, key=str
    )
    leaves = [x for part in fusion.parts for member in part for x in member.leaves]
    picks, keys = (
        (x.index.picks for x in leaves),
        {x.key for x in leaves if isinstance(x, RandomDraw)},
    )
    least = min((estimate(length, 2) for each in picks for _, length, _ in each), default=8)
    for guess in _guesses(symbols, values):
        lengths = dict(guess)
        for _ in range(len(symbols) + 1):
            try:
                graph = _at_sizes(nodes, list(given), read, outputs, lengths)
                variables = [_number(dim, lengths) for dim in own]
                inputs = [
                    Sample(dtype(x), _shape(x, lengths), _known(x, lengths), x in keys)
                    for x in given
                ]
            except _Unsuited as error:
                if not error.corrections:
                    break
                lengths |= error.corrections
            else:
                yield Body(graph, inputs, variables, max(least, 1), list(derived.values()))
                break


class _Unsuited(Exception):
    """The graph cannot have these sizes. `corrections` has those that others determine."""

    def __init__(self, corrections: Mapping[sympy.Symbol, int] | None = None) -> None:
        self.corrections = corrections


class _Boundary:
    """The values at which a body starts: the kernel's inputs, sizes, constants and outer values."""

    def __init__(self, graph: Graph, given: Container[Value]) -> None:
        self._graph, self._given = graph, given

    def __contains__(self, x: Any) -> bool:
        known = constant(x) is not None or symbolic_value(x) is not None
        return known or x in self._given or x.graph is not self._graph


def _is_named(dim: Dim) -> bool:
    return not isinstance(dim, int) and dim.value is not None


def _number(dim: Dim, lengths: Mapping[sympy.Symbol, int]) -> int:
    """A dimension's value at these lengths. The only unnamed one is dropout's key's."""
    if not isinstance(dim, int) and dim.value is None:
        return SEED_WORDS
    found = expression(dim).xreplace({s: sympy.Integer(n) for s, n in lengths.items()})
    if not found.is_Integer:
        raise _Unsuited
    return int(found)


def _shape(x: Value, lengths: Mapping[sympy.Symbol, int]) -> list[int]:
    return [_number(dim, lengths) for dim in dims(x)]


def _known(x: Value, lengths: Mapping[sympy.Symbol, int]) -> np.ndarray | None:
    if constant(x) is not None or (held := symbolic_value(x)) is None:
        return constant(x)
    return np.array([_number(dim, lengths) for dim in held], np.int64).reshape(dims(x))  # type: ignore[arg-type]


def _guesses(symbols: list[sympy.Symbol], values: list[Value]) -> list[dict[sympy.Symbol, int]]:
    """Lengths to try: first the longest that keep tensors small, and unequal before equal."""
    if not symbols:
        return [{}]
    ranked = []
    for length in _LENGTHS:
        for step in (12 if length > 12 else 2, 0, -2)[: 1 if len(symbols) == 1 else 3]:
            lengths = {s: max(length + i * step, 1) for i, s in enumerate(symbols)}
            try:
                shapes = [_shape(x, lengths) for x in values if x.shape and x.shape.is_dynamic()]
            except _Unsuited:
                continue
            largest = max(map(math.prod, shapes), default=1)
            if largest <= _HUGE and all(n > 0 for shape in shapes for n in shape):
                ranked.append((max(largest, _SMALL), lengths))
    return [lengths for _, lengths in sorted(ranked, key=lambda pair: pair[0])]


def _at_sizes(
    nodes: list[ir.Node],
    given: list[Value],
    read: list[Value],
    outputs: list[Value],
    lengths: Mapping[sympy.Symbol, int],
) -> Graph:
    inputs = [tensor(walk.fresh_name("x"), x.dtype, _shape(x, lengths)) for x in given]
    graph = Graph(inputs, (), nodes=(), opset_imports={"": OPSET, DOMAIN: 1}, name="body")
    op, mapping = Builder(graph), dict(zip(given, inputs, strict=True))
    for x in read:
        if (data := _known(x, lengths)) is not None:
            mapping[x] = op.const(data)
    for node in nodes:
        for y in node.outputs:
            mapping.pop(y, None)  # A derived input is computed here, not read.
        (copy,) = op.copy([node], mapping)
        for y in copy.outputs:
            y.shape = y.const_value = None
            notes.SYMBOLIC_VALUE.set(y, None)
        inference.infer(copy)
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            shape = ir.Shape(_shape(old, lengths))
            if lengths and new.shape is not None and new.shape.is_static() and new.shape != shape:
                pairs = zip(map(expression, dims(old)), new.shape.numpy(), strict=False)
                raise _Unsuited({s: n for s, n in pairs if n > 0 and lengths.get(s, n) != n})
            new.shape, new.type = shape, old.type
    graph.outputs.extend(op.Identity(mapping[y]) for y in outputs)
    return graph
