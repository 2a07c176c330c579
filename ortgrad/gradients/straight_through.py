"""Gradients that pass straight through quantisation, within its range.

An integer has no gradient. So each quantised value gets a float twin, its *levels*, which equal it
and have the gradient of `x / scale + zero_point`. The model's own nodes still give every value:
the twins only steer the sweep, and what backward does not read of them is dropped.
"""

from __future__ import annotations

from onnx_ir import DataType, Graph, Node, TensorType, Value

from ortgrad.autodiff.registry import Gradients, has_users_template, register_gradient
from ortgrad.errors import UnsupportedError
from ortgrad.graph import inference, notes, walk
from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder, schema, type_names
from ortgrad.graph.functions import MICROSOFT, operator
from ortgrad.graph.values import (
    DOMAIN,
    attribute,
    constant,
    dtype,
    inputs,
    made_by,
    opset,
    rank,
    source,
)
from ortgrad.ops.quantized import FORMS, is_single, qdq_form
from ortgrad.ops.routing import stop_gradient, straight_through

Levels = dict[Value, Value]
FLOAT = DataType.FLOAT


def pass_straight_through(op: Builder, levels: Levels | None = None) -> None:
    """Connect what is dequantised to what was quantised, in an inferred graph."""
    levels = {} if levels is None else levels
    for node in list(op.graph):
        for body in walk.subgraphs(node):
            pass_straight_through(Builder(body, op), levels)
        op.cursor, op.source = node, source(node)
        try:
            _follow(op, node, levels)
        except UnsupportedError as error:
            _block(op, node, levels, error.reason)


def remove_rounding(graph: Graph) -> bool:
    """Make a graph compute the function whose gradient it is given. Returns whether it changed."""
    ties = [node for node in graph.all_nodes() if made_by(node.outputs[0], "StraightThrough")]
    for node in ties:
        node.domain, node.op_type, node.version = "", "Identity", None
        node.replace_input_with(0, node.inputs[1])
        node.resize_inputs(1)
    return bool(ties)


def _follow(op: Builder, node: Node, levels: Levels) -> None:
    kind = node.op_type if node.domain in ("", MICROSOFT) else None
    if (node.domain, node.op_type) in FORMS:
        if not has_users_template(node):
            _through_form(op, node, levels)
    elif kind in ("QuantizeLinear", "DynamicQuantizeLinear"):
        _tie(op, node.outputs[0], _unrounded(op, node), levels)
    elif bodies := walk.subgraphs(node):
        crossing = [*node.inputs, *(y for body in bodies for y in body.outputs)]
        if any(value in levels for value in crossing):
            raise UnsupportedError("a quantised value goes into or comes out of its body")
    elif not any(x in levels for x in node.inputs):
        return
    elif kind == "DequantizeLinear":
        if node.inputs[0] in levels:
            _tie(op, node.outputs[0], _dequantized(op, node, levels), levels)
    elif kind in ("Cast", "CastLike"):
        if node.inputs[0] in levels and node.outputs[0].dtype != DataType.BOOL:
            _tie(op, node.outputs[0], levels[inputs(node)[0]], levels)
    else:
        _through_operator(op, node, levels)


def _through_form(op: Builder, node: Node, levels: Levels) -> None:
    scratch = op.subgraph()
    twins = [scratch.Identity(y) for y in qdq_form(scratch, node)]  # Tying replaces the results.
    for inner in list(scratch.graph):
        scratch.graph.remove(inner)
        op.place(inner)
        _follow(op, inner, levels)
    for y, twin in zip(node.outputs, twins, strict=False):
        result = inputs(twin.producer())[0]
        if y.name:
            _tie(op, y, levels.get(result, result), levels)


def _through_operator(op: Builder, node: Node, levels: Levels) -> None:
    """An operator that takes floats too, such as Reshape or MaxPool, runs on the levels."""
    if node.domain or (formal := schema(node.op_type, opset(node))) is None:
        raise UnsupportedError("it takes a quantised value")
    taken = type_names(node.op_type, opset(node), len(node.inputs))
    given = type_names(node.op_type, opset(node), len(node.outputs), "outputs")
    kinds = {kind for kind, x in zip(taken, node.inputs, strict=True) if x in levels} & set(given)
    if not kinds:  # It compares, counts or indexes.
        return
    allowed = {entry.type_param_str: entry.allowed_type_strs for entry in formal.type_constraints}
    if not all("tensor(float)" in allowed.get(kind, ()) for kind in kinds):
        raise UnsupportedError("it works on the bits of a quantised value")
    pairs = zip(taken, node.inputs, strict=True)
    operands = [_levels_of(op, x, levels) if x and kind in kinds else x for kind, x in pairs]
    same = op.node(node.op_type, operands, {}, outputs=len(node.outputs))
    same.version = node.version
    same.attributes.update(node.attributes)
    notes.TWIN.set(same, True)
    inference.infer(same)
    for kind, y, twin in zip(given, node.outputs, same.outputs, strict=True):
        if kind in kinds and y.name:
            _tie(op, y, twin, levels)


@formula
def _unrounded(op: Builder, node: Node) -> Value:
    """As in PyTorch's fake quantisation, a value is in range if it rounds to a level that is."""
    x, y = op.cast(inputs(node)[0], FLOAT), node.outputs[0]
    if node.op_type == "DynamicQuantizeLinear":  # Its range is that of its input.
        readers = node.outputs[1].uses()
        scale = stop_gradient(op, node.outputs[1])  # Dequantising undoes any change of it.
        for reader, position in readers:
            reader.replace_input_with(position, scale)
        return x / scale + op.cast(node.outputs[2], FLOAT)
    scale, zero = _scale_and_zero(op, node)
    steps = x / scale
    level = steps if dtype(y).is_floating_point() else op.Round(steps)
    if zero is not None:
        level, steps = level + zero, steps + zero
    low, high = (op.const(end, FLOAT) for end in (dtype(y).min, dtype(y).max))
    inside = op.And(op.GreaterOrEqual(level, low), op.LessOrEqual(level, high))
    return op.Where(inside, steps, op.Where(op.Less(level, low), low, high))


def _dequantized(op: Builder, node: Node, levels: Levels) -> Value:
    x, (scale, zero) = levels[inputs(node)[0]], _scale_and_zero(op, node)
    return op.Mul(x if zero is None else op.Sub(x, zero), scale)


def _scale_and_zero(op: Builder, node: Node) -> tuple[Value, Value | None]:
    """Those of a QuantizeLinear or DequantizeLinear, as floats that broadcast to its input."""
    x, scale, zero = inputs(node, 3)
    axis, block = attribute(node, "axis", 1), attribute(node, "block_size")

    def spread(given: Value) -> Value:
        given = _as_float(op, given)
        if is_single(scale):
            return op.reshape(given, [])
        if block:
            return op.like(
                op.Gather(given, op.Div(op.arange(op.size(x, axis)), block), axis=axis), x
            )
        later = -axis - 1 if axis < 0 else rank(x) - 1 - axis
        return op.reshape(given, [op.numel(given), *[1] * later])

    return spread(scale), zero and spread(zero)


def _as_float(op: Builder, x: Value) -> Value:
    if x.dtype is None or x.dtype.bitwidth >= 8:
        return op.cast(x, FLOAT)
    if (data := constant(x)) is not None and data.size == 1:
        return op.const(data, FLOAT)
    return op.DequantizeLinear(x, op.const(1.0))  # ONNX Runtime 1.22 cannot cast 4-bit integers.


def _levels_of(op: Builder, x: Value, levels: Levels) -> Value:
    return levels[x] if x in levels else _as_float(op, x)


def _is_real(y: Value) -> bool:
    return y.dtype is not None and y.dtype.is_floating_point() and y.dtype.bitwidth > 8


def _tie(op: Builder, y: Value, twin: Value, levels: Levels) -> None:
    """Give `y` the gradient of `twin`."""
    op.like(twin, y)
    if _is_real(y):
        _take_over(y, straight_through(op, y, op.cast_like(twin, y)), spared=twin.producer())
    else:
        levels[y] = straight_through(op, _as_float(op, y), twin)


def _take_over(old: Value, new: Value, spared: Node | None) -> None:
    for node, position in old.uses():
        if node is not spared and node is not new.producer():
            node.replace_input_with(position, new)
    assert old.graph is not None
    for position, value in enumerate(old.graph.outputs):
        if value is old:
            old.graph.outputs[position] = new
    new.name, old.name = old.name, walk.fresh_name("rounded")
    notes.NAME.set(new, notes.NAME.of(old))


def _block(op: Builder, node: Node, levels: Levels, reason: str) -> None:
    """Have the sweep refuse the node, if a gradient would be lost in it."""
    operands = [levels.get(x, x) for x in walk.operands(node)]
    for y in node.outputs:
        if y.name and y.dtype not in (DataType.BOOL, DataType.INT64) and type(y.type) is TensorType:
            twin = blocked(op, y if _is_real(y) else _as_float(op, y), *operands, reason=reason)
            _tie(op, y, twin, levels)


@operator
def blocked(op: Builder, value: Value, *operands: Value, reason: str) -> Value:
    """`value`, which depends on `operands` in a way that no gradient can follow."""
    return value


@register_gradient("Blocked", DOMAIN)
def refuse(op: Builder, node: Node, dy: Value) -> Gradients:
    raise UnsupportedError(
        f"no gradient can pass, since {attribute(node, 'reason')}",
        remedy="Dequantise before this node, or train only what comes after it.",
    )
