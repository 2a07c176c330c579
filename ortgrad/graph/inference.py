"""Symbolic types and shapes, a node at a time. The one user of `onnx_shape_inference`.

A gradient trusts that equal dimensions are equal at run time. So every unknown dimension gets a
name of its own, expressions are canonical, and the library's guesses are replaced by unknowns.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnx_shape_inference as library
import sympy
from onnx_ir import DataType, Graph, Node, Value

from ortgrad.graph.values import INT64_MAX, Dim, attribute, constant, content, inputs, opset
from ortgrad.graph.walk import subgraphs

BROADCASTING = frozenset((
    "Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater",
    "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow", "Sub",
    "Sum", "Where", "Xor",
))  # fmt: skip

_unknowns = itertools.count()
library.registry.collect()


def unknown() -> ir.SymbolicDim:
    """A dimension that equals only itself."""
    return ir.SymbolicDim(f"_unknown{next(_unknowns)}")


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, positive=True)


def expression(dim: Dim) -> sympy.Expr:
    return sympy.Integer(dim) if isinstance(dim, int) else dim._expr


@functools.lru_cache(maxsize=4096)
def to_dim(expr: sympy.Expr) -> Dim:
    """The one spelling of an expression, so that `a*b` equals `b*a`."""
    expr = sympy.expand(expr)
    return int(expr) if expr.is_Integer else ir.SymbolicDim(expr)


def canonical(dim: Dim) -> Dim:
    if isinstance(dim, int):
        return dim
    return unknown() if dim.value is None else to_dim(expression(dim))


def broadcast(shapes: Iterable[Sequence[Dim]]) -> list[Dim]:
    result: list[Dim] = []
    for column in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        options = set(column) - {1} or {1}
        fixed = [dim for dim in options if isinstance(dim, int)]
        # Of two different symbols, either may turn out to be 1.
        result.append(fixed[0] if fixed else options.pop() if len(options) == 1 else unknown())
    return result[::-1]


class _Context(library.ShapeInferenceContext):
    def new_symbolic_dim(self) -> ir.SymbolicDim:
        return unknown()

    def get_symbolic_value(self, value: Value) -> list[Dim] | None:
        if value.dtype != DataType.INT64:  # Sizes cast to floats no longer divide as integers.
            return None
        if value.const_value is not None and value.const_value.size > 64:
            return None
        return content(value) or super().get_symbolic_value(value)

    def set_symbolic_value(self, value: Value, data: list[Dim]) -> None:
        if value.dtype != DataType.INT64 or value.shape not in ([], [len(data)]):
            return
        value.meta["content"] = data = [canonical(dim) for dim in data]
        if all(isinstance(dim, int) and abs(dim) <= INT64_MAX for dim in data):
            value.const_value = ir.tensor(np.array(data if value.shape else data[0], np.int64))


def infer(node: Node) -> None:
    """Set what can be known of the node's outputs, and of its subgraphs."""
    context = _Context({node.domain: opset(node)}, policy="override")
    for body in subgraphs(node):
        _infer_body(node, body)
    rule = library.registry.get(node.domain, node.op_type, version=opset(node))
    # A rule that fails leaves unknowns. ONNX Runtime reports the node if it is really invalid.
    with contextlib.suppress(Exception):
        (rule or _infer_with_onnx)(context, node)
    if not node.domain:
        _correct(context, node)
    for value in node.outputs:
        if value.shape is not None and not value.shape.is_static():
            value.shape = ir.Shape([canonical(dim) for dim in value.shape])


def infer_graph(graph: Graph) -> None:
    """Infer a model's graph afresh. Declared inner shapes count only where inference is silent."""
    for value in graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape([_plain(dim) for dim in value.shape])
    for value in graph.initializers.values():
        if value.const_value is not None and value.shape is None:
            value.dtype, value.shape = (
                value.const_value.dtype,
                ir.Shape(value.const_value.shape.numpy()),
            )
    for node in graph:
        declared = [value.shape for value in node.outputs]
        for value in node.outputs:
            value.shape = None
        infer(node)
        for value, shape in zip(node.outputs, declared, strict=True):
            if value.shape is None and shape is not None:
                value.shape = ir.Shape(
                    [dim if isinstance(dim, int) else unknown() for dim in shape]
                )


def declare_function_results(model: ir.Model) -> None:
    """Find the types and shapes of calls to local functions, which one node cannot tell."""
    with contextlib.suppress(Exception):
        library.infer_symbolic_shapes(model, warn_on_missing=False)


def _plain(dim: Dim) -> Dim:
    """Exporters name dimensions freely: only an identifier is safe to compute with."""
    if isinstance(dim, int):
        return dim if dim >= 0 else unknown()
    return dim if dim.value and dim.value.isidentifier() else unknown()


def _infer_body(node: Node, body: Graph) -> None:
    if body.meta.get("inferred"):
        return
    for inner, outer in zip(body.inputs, node.inputs[-len(body.inputs) :], strict=False):
        if inner.type is None and outer is not None:
            inner.type = outer.type
        if inner.shape is not None:  # A body's names say nothing of the outer graph's.
            inner.shape = ir.Shape([d if isinstance(d, int) else unknown() for d in inner.shape])
    infer_graph(body)


def _infer_with_onnx(context: _Context, node: Node) -> None:
    given = {str(value.name): value for value in node.inputs if value is not None}
    types = {name: ir.serde.serialize_value(value).type for name, value in given.items()}
    schema = onnx.defs.get_schema(node.op_type, opset(node), node.domain)
    found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types)
    for value in node.outputs:
        if proto := found.get(str(value.name)):
            value.type = ir.serde.deserialize_type_proto_for_type(proto)
            value.shape = ir.serde.deserialize_type_proto_for_shape(proto)


def _correct(context: _Context, node: Node) -> None:
    """Replace the library's answer where it assumes what need not hold."""
    output = node.outputs[0]
    if node.op_type == "Constant":
        output.const_value = ir.convenience.get_const_tensor(output)
    shapes: list[Any] = [None if value is None else value.shape for value in node.inputs]
    if node.op_type == "ConstantOfShape" and output.shape is None:
        output.shape = _unknown_shape(_length(inputs(node)[0]))
    if not shapes or shapes[0] is None:
        return
    if node.op_type.startswith(("Reduce", "Squeeze", "Unsqueeze")) and any(node.inputs[1:]):
        if constant(node.inputs[1]) is None:
            output.shape = _unknown_shape(_rank_after_axes(node, len(shapes[0])))
    elif output.shape is None and node.op_type != "Expand":
        return
    elif node.op_type in BROADCASTING and not any(shape is None for shape in shapes):
        output.shape = ir.Shape(broadcast(shape.dims for shape in shapes))
    elif node.op_type == "MatMul" and min(map(len, shapes)) > 2:
        batch = broadcast(shape.dims[:-2] for shape in shapes)
        output.shape = ir.Shape([*batch, shapes[0][-2], shapes[1][-1]])
    elif node.op_type == "Expand":
        target = context.get_symbolic_value(inputs(node)[1])
        if target is None and (length := _length(inputs(node)[1])) is not None:
            target = [unknown() for _ in range(length)]
        output.shape = None if target is None else ir.Shape(broadcast([shapes[0].dims, target]))
    elif node.op_type == "Slice" and len(node.inputs) > 2:
        output.shape = ir.Shape(_sliced(node, list(shapes[0].dims)))
    elif node.op_type == "If":
        for value, a, b in zip(node.outputs, *(g.outputs for g in subgraphs(node)), strict=True):
            known = a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape)
            pairs = zip(a.shape or (), b.shape or (), strict=False)
            value.shape = (
                ir.Shape([x if x == y else unknown() for x, y in pairs]) if known else None
            )


def _length(vector: Value) -> int | None:
    length = vector.shape[0] if vector.shape else None
    return length if isinstance(length, int) else None


def _unknown_shape(rank: int | None) -> ir.Shape | None:
    return None if rank is None else ir.Shape([unknown() for _ in range(rank)])


def _rank_after_axes(node: Node, rank: int) -> int | None:
    """The rank of a result whose axes are given at run time."""
    count = _length(inputs(node)[1])
    if node.op_type == "Unsqueeze":
        return None if count is None else rank + count
    if node.op_type != "Squeeze" and attribute(node, "keepdims", 1):
        return rank
    if count == 0 and node.op_type != "Squeeze":
        return rank if attribute(node, "noop_with_empty_axes") else 0
    return rank - count if count else None


def _sliced(node: Node, shape: list[Dim]) -> list[Dim]:
    _, *given = inputs(node, 5)
    starts, ends, axes, steps = (constant(value) for value in given)
    if axes is None and (given[2] is not None or starts is None):
        return [unknown() for _ in shape]
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):  # type: ignore[arg-type]
        if starts is None or ends is None or (steps is None and given[3] is not None):
            shape[axis] = unknown()
            continue
        start, end, step = int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i])
        if isinstance(size := shape[axis], int):
            start = max(start, -size)  # ONNX clamps a backward slice's start to 0, Python to -1.
            shape[axis] = len(range(size)[start:end:step])
        elif not ((start, step) == (0, 1) and end >= 2**31 - 1) and not (
            (start, step) == (-1, -1) and end <= -(2**31)
        ):
            shape[axis] = unknown()
    return shape
