"""Type and symbolic shape inference, one node at a time, on top of `onnx_shape_inference`.

Templates assume that dimensions which compare equal are equal at run time. So every unknown
dimension gets a unique name, expressions are canonical, and whatever that library only guesses is
replaced by an unknown. No other module imports the library.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnx_shape_inference as library
import sympy
from onnx_ir import DataType, Graph, Node, Value

from ortgrad.graph import notes, partial_shapes
from ortgrad.graph.partial_shapes import (
    PartialShape,
    is_sequence,
    join,
    partial_shape,
    stacked,
    static_part,
)
from ortgrad.graph.values import (
    INT64_MAX,
    Dim,
    attribute,
    constant,
    dims,
    inputs,
    look_through,
    opset,
    scalar,
    symbolic_value,
)
from ortgrad.graph.walk import subgraphs

BROADCASTING = frozenset((
    "Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater",
    "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow", "Sub",
    "Sum", "Where", "Xor",
))  # fmt: skip
_SEQUENCE_OPERATORS = frozenset((
    "ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase",
    "SequenceInsert", "SplitToSequence",
))  # fmt: skip

_MAX_SHAPE_LENGTH = 64  # A longer vector is taken to be data, not a shape.

_unknowns = itertools.count()
library.registry.collect()


def unknown() -> ir.SymbolicDim:
    """Return a new dimension that equals only itself."""
    return ir.SymbolicDim(f"_unknown{next(_unknowns)}")


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, positive=True)


def expression(dim: Dim) -> sympy.Expr:
    return sympy.Integer(dim) if isinstance(dim, int) else dim._expr


@functools.lru_cache(maxsize=4096)
def to_dim(expr: sympy.Expr) -> Dim:
    """Convert an expression to a dimension in canonical form, so that `a*b` equals `b*a`."""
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
        if value.const_value is not None and value.const_value.size > _MAX_SHAPE_LENGTH:
            return None
        return symbolic_value(value) or super().get_symbolic_value(value)

    def set_symbolic_value(self, value: Value, data: list[Dim]) -> None:
        if value.dtype != DataType.INT64 or value.shape not in ([], [len(data)]):
            return
        data = [canonical(dim) for dim in data]
        notes.SYMBOLIC_VALUE.set(value, data)
        if all(isinstance(dim, int) and abs(dim) <= INT64_MAX for dim in data):
            value.const_value = ir.tensor(np.array(data if value.shape else data[0], np.int64))


def infer(node: Node) -> None:
    """Infer the types and shapes of the node's outputs, and of the values in its subgraphs."""
    if not node.domain and node.op_type in _CONTROL_FLOW:
        _CONTROL_FLOW[node.op_type](node)
        return
    if not node.domain and node.op_type == "Concat" and _join_long_vectors(node):
        return
    context = _Context({node.domain: opset(node)}, policy="override")
    for body in subgraphs(node):
        _infer_body(body, [static_part(partial_shape(value)) for value in body.inputs])
    rule = library.registry.get(node.domain, node.op_type, version=opset(node))
    if not node.domain and node.op_type == "Split" and _is_dynamic(node, 1):
        rule = _infer_uneven_split
    elif squeezes_dynamic_size(node):
        rule = _infer_type_only
    # A rule that fails leaves unknowns. ONNX Runtime reports the node if it is really invalid.
    with contextlib.suppress(Exception):
        (rule or _infer_with_onnx)(context, node)
    if not node.domain:
        _correct(context, node)
    for value in node.outputs:
        if value.shape is not None and not value.shape.is_static():
            value.shape = ir.Shape([canonical(dim) for dim in value.shape])


def library_rule(op_type: str, domain: str) -> Callable[[Node], object]:
    """Return the operator's current shape rule, so that a replacement can fall back on it."""
    rule = library.registry.get(domain, op_type, version=1) or _infer_with_onnx
    return lambda node: rule(_Context({domain: opset(node)}, policy="override"), node)


def _is_dynamic(node: Node, position: int) -> bool:
    """Whether an optional input is present and is not a constant."""
    x = inputs(node, position + 1)[position]
    return x is not None and constant(x) is None


def squeezes_dynamic_size(node: Node) -> bool:
    """Whether the node is a Squeeze without axes, which drops a dynamic size only if it is 1."""
    if node.domain or node.op_type != "Squeeze" or any(node.inputs[1:]) or attribute(node, "axes"):
        return False
    shape = inputs(node)[0].shape
    return shape is not None and not shape.is_static()


def _infer_type_only(context: _Context, node: Node) -> None:
    """onnx_shape_inference 0.4 takes it that a Squeeze keeps every dynamic size."""
    node.outputs[0].type, node.outputs[0].shape = inputs(node)[0].type, None


def _infer_uneven_split(context: _Context, node: Node) -> None:
    """Infer a Split with run-time lengths, which onnx_shape_inference 0.4 takes to be equal."""
    x, lengths = inputs(node)
    known = context.get_symbolic_value(lengths) or [unknown() for _ in node.outputs]
    for y, length in zip(node.outputs, known, strict=True):
        y.type, y.shape = x.type, None if x.shape is None else x.shape.copy()
        if y.shape is not None:
            y.shape[attribute(node, "axis", 0)] = length


def _join_long_vectors(node: Node) -> bool:
    """Infer a Concat of long vectors. Return False for any other Concat.

    onnx_shape_inference 0.4 makes a symbol for each element, which takes seconds for a million.
    """
    shapes = [x.shape for x in inputs(node)]
    if not all(shape is not None and len(shape) == 1 for shape in shapes):
        return False
    if sum(shape[0] for shape in shapes if isinstance(shape[0], int)) <= _MAX_SHAPE_LENGTH:
        return False
    y, total = node.outputs[0], sum(expression(canonical(shape[0])) for shape in shapes)
    kind = next(filter(None, (x.dtype for x in inputs(node))), None)
    y.type, y.shape = ir.TensorType(kind) if kind else None, ir.Shape([to_dim(total)])
    return True


def infer_graph(graph: Graph) -> None:
    """Infer a model's graph anew. A declared inner shape is used only if inference finds none."""
    for value in graph.inputs:
        if value.shape is not None and is_sequence(value):
            set_partial_shape(value, static_part(value.shape.dims))
        elif value.shape is not None:
            value.shape = ir.Shape([_sanitized(dim) for dim in value.shape])
    _infer_nodes(graph)


def set_partial_shape(value: Value, shape: PartialShape) -> None:
    """Set a value's shape. For a sequence, record what the shapes of its tensors have in common."""
    if is_sequence(value):
        notes.ELEMENT_SHAPE.set(value, shape)
        value.shape = None
    elif isinstance(shape, tuple):
        value.shape = ir.Shape([unknown() if dim is None else dim for dim in shape])
    else:
        value.shape = None


def _infer_nodes(graph: Graph) -> None:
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
            if partial_shape(value) is None and shape is not None:
                set_partial_shape(value, static_part(shape.dims))


def declare_function_results(model: ir.Model) -> None:
    """Attach its definition to each call of a local function, and infer the call's results."""
    with contextlib.suppress(Exception):
        library.infer_symbolic_shapes(model, warn_on_missing=False)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            if function := model.functions.get(node.op_identifier()):
                notes.FUNCTION.set(node, function)


def _sanitized(dim: Dim) -> Dim:
    """Replace a negative dimension, or a name that is no identifier, by an unknown.

    Exporters name dimensions freely, and only an identifier is safe in an expression.
    """
    if isinstance(dim, int):
        return dim if dim >= 0 else unknown()
    return dim if dim.value and dim.value.isidentifier() else unknown()


def _infer_body(body: Graph, shapes: Sequence[PartialShape]) -> None:
    """Infer a subgraph whose inputs have these shapes, unless a builder has already done so."""
    if not notes.INFERRED.of(body):
        for value, shape in zip(body.inputs, shapes, strict=True):
            set_partial_shape(value, shape)
        _infer_nodes(body)


def _bind(inner: Value, outer: Value, shape: PartialShape) -> PartialShape:
    """Give a body's input its type. Return `shape`, or the declared shape if `shape` is None."""
    inner.type = inner.type or outer.type
    return static_part(inner.shape.dims) if shape is None and inner.shape is not None else shape


def _set_type_and_shape(value: Value, like: Value, shape: PartialShape) -> None:
    value.type = like.type or value.type
    set_partial_shape(value, shape)


def _infer_if(node: Node) -> None:
    for body in subgraphs(node):
        _infer_body(body, [])
    for value, a, b in zip(node.outputs, *(g.outputs for g in subgraphs(node)), strict=False):
        _set_type_and_shape(value, a if a.type else b, join([partial_shape(a), partial_shape(b)]))


def _infer_scan(node: Node) -> None:
    body, count = attribute(node, "body"), len(node.inputs) - attribute(node, "num_scan_inputs")
    shapes = [partial_shape(value) for value in inputs(node)]
    length = None
    for i, axis in enumerate(attribute(node, "scan_input_axes", [0] * len(shapes[count:])), count):
        if isinstance(shape := shapes[i], tuple) and length is None:
            length = shape[axis]
        shapes[i] = partial_shapes.unstacked(shape, axis)
    _infer_body(body, list(map(_bind, body.inputs, inputs(node), shapes)))
    for value, state in zip(node.outputs[:count], body.inputs, strict=False):
        _set_type_and_shape(value, state, partial_shape(state))
    axes = attribute(node, "scan_output_axes", itertools.repeat(0))
    for value, item, axis in zip(node.outputs[count:], body.outputs[count:], axes, strict=False):
        _set_type_and_shape(value, item, stacked(partial_shape(item), length, axis))


def _infer_loop(node: Node) -> None:
    """Infer a Loop. A state may change shape, so the body is inferred up to a fixed point."""
    body, initial = attribute(node, "body"), inputs(node)[2:]
    states, results = body.inputs[2:], body.outputs[1 : len(initial) + 1]
    for value, kind in zip(body.inputs, (DataType.INT64, DataType.BOOL), strict=False):
        value.type = value.type or ir.TensorType(kind)
    counters = [(1,) * len(value.shape or ()) for value in body.inputs[:2]]
    shapes = list(map(_bind, states, initial, map(partial_shape, initial)))
    declared = {value: value.shape for inner in body.all_nodes() for value in inner.outputs}
    while not notes.INFERRED.of(body):
        _infer_body(body, [*counters, *shapes])
        assumed, shapes = (
            shapes,
            list(map(join, zip(shapes, map(partial_shape, results), strict=True))),
        )
        if shapes == assumed:
            break
        for value, shape in declared.items():
            value.shape, value.const_value = shape, None
            notes.SYMBOLIC_VALUE.set(value, None)
    for value, *chain in zip(node.outputs, initial, states, results, strict=False):
        _set_type_and_shape(value, chain[1], join(map(partial_shape, chain)))
    trips, count = _trip_count(node), len(initial)
    for value, item in zip(node.outputs[count:], body.outputs[count + 1 :], strict=False):
        # After zero iterations, ONNX Runtime returns 0 for each size that is not static.
        shape = partial_shape(item) if trips else static_part(partial_shape(item))
        _set_type_and_shape(value, item, stacked(shape, trips))


def _trip_count(node: Node) -> int | None:
    """The number of iterations, if it is constant and the condition cannot end the loop sooner."""
    (limit, first), body = inputs(node, 2), attribute(node, "body")
    condition = look_through(body.outputs[0], "Identity")
    always_true = (first is None or scalar(first)) and (
        condition is body.inputs[1] or scalar(condition)
    )
    return max(scalar(limit), 0) if always_true and scalar(limit) is not None else None


def _infer_sequence_map(node: Node) -> None:
    body = attribute(node, "body")
    for inner, outer in zip(body.inputs, inputs(node), strict=True):
        if inner.type is None and outer.dtype is not None:
            inner.type = ir.TensorType(outer.dtype)
    _infer_body(body, [partial_shape(value) for value in inputs(node)])
    for value, item in zip(node.outputs, body.outputs, strict=False):
        value.type = ir.SequenceType(item.type) if item.type else value.type
        set_partial_shape(value, static_part(partial_shape(item)))


_CONTROL_FLOW = {
    "If": _infer_if,
    "Loop": _infer_loop,
    "Scan": _infer_scan,
    "SequenceMap": _infer_sequence_map,
}


def _infer_with_onnx(context: _Context, node: Node) -> None:
    operands = {str(value.name): value for value in node.inputs if value is not None}
    types = {name: ir.serde.serialize_value(value).type for name, value in operands.items()}
    schema = onnx.defs.get_schema(node.op_type, opset(node), node.domain)
    inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types)
    for value in node.outputs:
        if proto := inferred.get(str(value.name)):
            value.type = ir.serde.deserialize_type_proto_for_type(proto)
            value.shape = ir.serde.deserialize_type_proto_for_shape(proto)


def _correct(context: _Context, node: Node) -> None:
    """Correct the library's result where it rests on an assumption that may be false."""
    output = node.outputs[0]
    if node.op_type == "Constant":
        output.const_value = ir.convenience.get_const_tensor(output)
    if node.op_type in _SEQUENCE_OPERATORS:
        set_partial_shape(output, partial_shapes.of_sequence_operator(node))
        return
    if node.op_type == "Identity" and not partial_shapes.is_tensor(x := inputs(node)[0]):
        _set_type_and_shape(output, x, partial_shape(x))
        return
    shapes: list[Any] = [None if value is None else value.shape for value in node.inputs]
    if node.op_type == "ConstantOfShape" and (sizes := symbolic_value(inputs(node)[0])):
        output.shape = ir.Shape(sizes)
    elif node.op_type == "ConstantOfShape" and output.shape is None:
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
    elif node.op_type == "Pad" and _is_dynamic(node, 3):
        output.shape = _unknown_shape(len(shapes[0]))
    elif node.op_type == "Split" and not any(node.inputs[1:]) and 0 in dims(node.outputs[-1]):
        # With too few elements, as 5 for 4 parts, ONNX's checker infers other lengths than these.
        for y in node.outputs if 0 not in shapes[0] and not attribute(node, "split") else ():
            y.shape = _unknown_shape(len(shapes[0]))
    elif node.op_type == "Slice" and len(node.inputs) > 2:
        output.shape = ir.Shape(_sliced_shape(node, list(shapes[0].dims)))
    elif node.op_type == "ConvTranspose" and _may_fall_short(node, shapes[1]):
        output.shape = ir.Shape([*dims(output)[:2], *(unknown() for _ in dims(output)[2:])])


def _may_fall_short(node: Node, weight: ir.Shape | None) -> bool:
    """Whether a ConvTranspose with SAME padding may have a kernel that is shorter than its stride.

    ONNX Runtime 1.32 then returns less than `size * stride`, which ONNX specifies.
    """
    if weight is None or not attribute(node, "auto_pad", "").startswith("SAME"):
        return False
    pairs = zip(weight.dims[2:], attribute(node, "strides", ()), strict=False)
    return any(stride > (kernel if isinstance(kernel, int) else 1) for kernel, stride in pairs)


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


def _sliced_shape(node: Node, shape: list[Dim]) -> list[Dim]:
    _, *operands = inputs(node, 5)
    starts, ends, axes, steps = (constant(value) for value in operands)
    if axes is None and (operands[2] is not None or starts is None):
        return [unknown() for _ in shape]
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):  # type: ignore[arg-type]
        if starts is None or ends is None or (steps is None and operands[3] is not None):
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
