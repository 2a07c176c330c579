"""Emitting the node for a library call, which reads strided views without a copy."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
from onnx_ir import DataType, Node, Value

from ortgrad.graph import notes
from ortgrad.graph.builder import Builder
from ortgrad.graph.inference import expression
from ortgrad.graph.sizes import Size, Symbolic
from ortgrad.graph.values import Dim, attribute, dims, dtype, inputs, produced_by, source
from ortgrad.graph.windows import with_shape
from ortgrad.kernels.codegen.kernel import DOMAIN
from ortgrad.passes.simplify import RESHAPES, permutation
from ortgrad.runtime.library.invocation import Length, LibraryCall, Operand
from ortgrad.runtime.lowered import LIBRARY


class View(NamedTuple):
    """An operand of a call: a dense tensor, and the view operations that the call applies to it."""

    base: Value
    steps: Sequence[tuple[str, Sequence[Size]]] = ()


class Result(NamedTuple):
    """A tensor that a call produces."""

    dtype: DataType
    sizes: Sequence[Size] | None  # None if they are not known before the call.
    order: Sequence[int] | None = None  # Its axes, from the outermost in memory.


def view(op: Builder, x: Value, through: Collection[str]) -> View:
    """`x` as a view, traced back through reshapes and through nodes of the types in `through`."""
    node = produced_by(x, *RESHAPES, *through)
    if node is None or node.graph is not op.graph or inputs(node)[0].shape is None:
        return View(x)
    operand = inputs(node)[0]
    base, steps = view(op, operand, through)
    step: tuple[str, Sequence[Size]]
    if node.op_type == "Transpose":
        step = "permute", permutation(node) or []
    elif node.op_type == "Split":
        axis, earlier = attribute(node, "axis", 0), node.outputs[: node.outputs.index(x)]
        step = "narrow", [axis, sum(op.size(y, axis) for y in earlier), op.size(x, axis)]
    elif node.op_type == "Expand":
        step = "expand", op.sizes(x)
    elif steps and _bounds(dims(operand)) <= _bounds(dims(x)):
        step = "view", op.sizes(x)
    else:  # The input is dense, or the reshape merges axes that may not be adjacent in memory.
        return View(x)
    return View(base, [*steps, step])


def _bounds(shape: Sequence[Dim]) -> set[sympy.Expr]:
    """The products of the leading dimensions. A reshape that keeps them all only splits axes."""
    counts = itertools.accumulate(map(expression, shape), operator.mul)
    return set(map(sympy.expand, counts)) - {sympy.S.One}


def stored_as(op: Builder, x: Value, order: Sequence[int] | None) -> View:
    """`x` as a view of a tensor that is dense in this order of its axes."""
    if order is None:
        return View(x)
    return View(op.Transpose(x, perm=list(order)), [("permute", _inverse(order))])


def _inverse(order: Sequence[int]) -> list[int]:
    return [list(order).index(axis) for axis in range(len(order))]


def is_used(y: Value) -> bool:
    return bool(y.uses()) or y.is_graph_output()


def like(op: Builder, y: Value, operands: Sequence[Value | None]) -> Result | None:
    """A Result with the type and shape of `y`, or None if the operands do not give its sizes."""
    axes = {dim: (x, axis) for x in operands if x for axis, dim in enumerate(dims(x))}
    sizes = [op.size(*axes[dim]) if dim in axes else op.resolve(dim) for dim in dims(y)]
    return None if any(size is None for size in sizes) else Result(dtype(y), sizes)  # type: ignore[arg-type]


def call(
    op: Builder,
    nodes: Sequence[Node],
    function: str,
    operands: Sequence[View | Value | None],
    results: Sequence[Result | None],
    numbers: Mapping[str, Value] = {},
    **settings: Any,
) -> list[Any]:
    """Emit a call of `invocation.FUNCTIONS[function]` that does the work of `nodes`.

    `numbers` are integers that the call reads on the host. A result of None is not computed.
    """
    varying: dict[Dim, Value] = {}

    def lengths(sizes: Sequence[Size]) -> list[Length]:
        for size in sizes:
            if isinstance(size, Symbolic):
                varying.setdefault(size.dim, size.value)
        return [n if isinstance(n, int) else [list(varying).index(n.dim)] for n in sizes]

    def described(kind: DataType, sizes: Any, steps: Sequence[Any]) -> Operand:
        views = [(name, lengths(arguments)) for name, arguments in steps]
        return Operand(int(kind), None if sizes is None else lengths(sizes), views)

    views = [View(x) if isinstance(x, Value) else x for x in operands]
    input_specs = [x and described(dtype(x.base), op.sizes(x.base), x.steps) for x in views]
    stored = [y and _in_memory(y) for y in results]
    output_specs = [y and described(*y) for y in stored]
    code = LibraryCall(
        function, settings, len(varying), list(numbers), input_specs, output_specs
    ).to_json()
    parts = [*varying.values(), *numbers.values()]
    vector = op.Concat(*parts, axis=0) if parts else op.const([], DataType.INT64)
    read = [vector, *(x.base for x in views if x)]
    node = op.node(LIBRARY + function, read, {}, DOMAIN, sum(map(bool, results)))
    origins = tuple((each.op_type, source(each)) for each in nodes)
    notes.GENERATED.set(node, notes.Generated(code, False, origins))
    outputs = iter(node.outputs)
    return [y and _typed(op, next(outputs), y) for y in results]


def _in_memory(y: Result) -> tuple[DataType, Sequence[Size] | None, list[Any]]:
    """A result's type, its sizes in memory order, and the steps that restore its own order."""
    if y.sizes is None or y.order is None:
        return y.dtype, y.sizes, []
    return y.dtype, [y.sizes[axis] for axis in y.order], [("permute", _inverse(y.order))]


def _typed(op: Builder, output: Value, y: Result) -> Value:
    output.dtype, sizes, steps = _in_memory(y)
    if sizes is not None:
        with_shape(output, sizes)
    return op.Transpose(output, perm=steps[0][1]) if steps else output
