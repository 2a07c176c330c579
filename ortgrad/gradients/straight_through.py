"""The straight-through estimator for quantised ONNX models.

An integer has no gradient. So each quantised value gets a float *proxy*, which has the same data
and, inside the quantiser's range, the gradient of `x / scale + zero_point`. The model's own nodes
still compute every result. The proxies only route gradients, and are pruned unless backward reads
them.
"""

from __future__ import annotations

from onnx_ir import DataType, Graph, Node, Value

from ortgrad.autodiff.registry import Gradients, has_users_template, register_gradient
from ortgrad.errors import UnsupportedError
from ortgrad.graph import inference, notes, walk
from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder, schema, type_names
from ortgrad.graph.functions import MICROSOFT, operator
from ortgrad.graph.partial_shapes import is_tensor
from ortgrad.graph.values import (
    DOMAIN,
    attribute,
    constant,
    dtype,
    inputs,
    opset,
    produced_by,
    rank,
    source,
)
from ortgrad.ops.quantization import QDQ_FORMS, is_per_tensor, qdq_form
from ortgrad.ops.routing import stop_gradient, straight_through

Proxies = dict[Value, Value]  # The float proxy of each quantised value.
FLOAT = DataType.FLOAT


def pass_straight_through(op: Builder, proxies: Proxies | None = None) -> None:
    """Give dequantised values a gradient path to the floats that were quantised.

    The graph's types and shapes must have been inferred.
    """
    proxies = {} if proxies is None else proxies
    for node in list(op.graph):
        for body in walk.subgraphs(node):
            pass_straight_through(Builder(body, op), proxies)
        op.cursor, op.source = node, source(node)
        try:
            _follow(op, node, proxies)
        except UnsupportedError as error:
            _block(op, node, proxies, error.reason)


def remove_rounding(graph: Graph) -> bool:
    """Replace each rounded value by its unrounded proxy. Return whether there were any.

    The graph then computes the function whose true gradient is the straight-through gradient.
    """
    ties = [node for node in graph.all_nodes() if produced_by(node.outputs[0], "StraightThrough")]
    for node in ties:
        node.domain, node.op_type, node.version = "", "Identity", None
        node.replace_input_with(0, node.inputs[1])
        node.resize_inputs(1)
    return bool(ties)


def _follow(op: Builder, node: Node, proxies: Proxies) -> None:
    """Make proxies for the node's outputs, if it makes or reads a quantised value."""
    kind = node.op_type if node.domain in ("", MICROSOFT) else None
    if (node.domain, node.op_type) in QDQ_FORMS:
        if not has_users_template(node):
            _through_form(op, node, proxies)
    elif kind in ("QuantizeLinear", "DynamicQuantizeLinear"):
        _tie(op, node.outputs[0], _unrounded(op, node), proxies)
    elif bodies := walk.subgraphs(node):
        crossing = [*node.inputs, *(y for body in bodies for y in body.outputs)]
        if any(value in proxies for value in crossing):
            raise UnsupportedError("a quantised value goes into or comes out of its body")
    elif not any(x in proxies for x in node.inputs):
        return
    elif kind == "DequantizeLinear":
        if node.inputs[0] in proxies:
            _tie(op, node.outputs[0], _dequantized(op, node, proxies), proxies)
    elif kind in ("Cast", "CastLike"):
        if node.inputs[0] in proxies and node.outputs[0].dtype != DataType.BOOL:
            _tie(op, node.outputs[0], proxies[inputs(node)[0]], proxies)
    else:
        _through_operator(op, node, proxies)


def _through_form(op: Builder, node: Node, proxies: Proxies) -> None:
    """Give an integer operator the gradient of its QDQ form: dequantise, compute, quantise."""
    scratch = op.subgraph()
    # `_tie` may replace a result of the form. An Identity on each one tracks the replacement.
    pins = [scratch.Identity(y) for y in qdq_form(scratch, node)]
    for inner in list(scratch.graph):
        scratch.graph.remove(inner)
        op.place(inner)
        _follow(op, inner, proxies)
    for y, pin in zip(node.outputs, pins, strict=False):
        result = inputs(pin.producer())[0]
        if y.name:
            _tie(op, y, proxies.get(result, result), proxies)


def _through_operator(op: Builder, node: Node, proxies: Proxies) -> None:
    """Repeat on the proxies an operator that also takes floats, such as Reshape or MaxPool."""
    if node.domain or (formal := schema(node.op_type, opset(node))) is None:
        raise UnsupportedError("it takes a quantised value")
    input_types = type_names(node.op_type, opset(node), len(node.inputs))
    output_types = type_names(node.op_type, opset(node), len(node.outputs), "outputs")
    quantized = {kind for kind, x in zip(input_types, node.inputs, strict=True) if x in proxies}
    # In the sequence operators, "I" is the type of positions and lengths.
    if quantized != {"I"} and not all(map(is_tensor, [*walk.operands(node), *node.outputs])):
        raise UnsupportedError("a quantised value is in a sequence or an optional value")
    if node.op_type == "BitCast":
        raise UnsupportedError("it works on the bits of a quantised value")
    kinds = quantized & set(output_types)
    if not kinds:  # The operator compares, counts or indexes, which has no gradient.
        return
    allowed = {entry.type_param_str: entry.allowed_type_strs for entry in formal.type_constraints}
    if not all("tensor(float)" in allowed.get(kind, ()) for kind in kinds):
        raise UnsupportedError("it works on the bits of a quantised value")
    pairs = zip(input_types, node.inputs, strict=True)
    operands = [_proxy_of(op, x, proxies) if x and kind in kinds else x for kind, x in pairs]
    copy = op.node(node.op_type, operands, {}, outputs=len(node.outputs))
    copy.version = node.version
    copy.attributes.update(node.attributes)
    notes.FLOAT_COPY.set(copy, True)
    inference.infer(copy)
    for kind, y, proxy in zip(output_types, node.outputs, copy.outputs, strict=True):
        if kind in kinds and y.name:
            _tie(op, y, proxy, proxies)


@formula
def _unrounded(op: Builder, node: Node) -> Value:
    """Return `x / scale + zero_point`, clipped to the range of the quantised type.

    As in PyTorch's fake quantisation, a value is in range if it rounds to a level that is.
    """
    x, y = op.cast(inputs(node)[0], FLOAT), node.outputs[0]
    if node.op_type == "DynamicQuantizeLinear":  # Its range covers its input, so it never clips.
        consumers = node.outputs[1].uses()
        scale = stop_gradient(op, node.outputs[1])  # Dequantising cancels any change of scale.
        for consumer, position in consumers:
            consumer.replace_input_with(position, scale)
        return x / scale + op.cast(node.outputs[2], FLOAT)
    scale, zero = _scale_and_zero(op, node)
    steps = x / scale
    level = steps if dtype(y).is_floating_point() else op.Round(steps)
    if zero is not None:
        level, steps = level + zero, steps + zero
    low, high = (op.const(end, FLOAT) for end in (dtype(y).min, dtype(y).max))
    inside = op.And(op.GreaterOrEqual(level, low), op.LessOrEqual(level, high))
    return op.Where(inside, steps, op.Where(op.Less(level, low), low, high))


@formula
def _dequantized(op: Builder, node: Node, proxies: Proxies) -> Value:
    x, (scale, zero) = proxies[inputs(node)[0]], _scale_and_zero(op, node)
    return (x if zero is None else x - zero) * scale


@formula
def _scale_and_zero(op: Builder, node: Node) -> tuple[Value, Value | None]:
    """The node's scale and zero point, as floats that broadcast to its first input."""
    x, scale, zero = inputs(node, 3)
    axis, block = attribute(node, "axis", 1), attribute(node, "block_size")

    def aligned(value: Value) -> Value:
        value = _as_float(op, value)
        if is_per_tensor(scale):
            return op.reshape(value, [])
        if block:
            return op.like(op.Gather(value, op.arange(op.size(x, axis)) / block, axis=axis), x)
        trailing = -axis - 1 if axis < 0 else rank(x) - 1 - axis
        return op.reshape(value, [op.numel(value), *[1] * trailing])

    return aligned(scale), zero and aligned(zero)


def _as_float(op: Builder, x: Value) -> Value:
    if x.dtype is None or x.dtype.bitwidth >= 8:
        return op.cast(x, FLOAT)
    if (data := constant(x)) is not None and data.size == 1:
        return op.const(data, FLOAT)
    return op.DequantizeLinear(x, op.const(1.0))  # ONNX Runtime 1.22 cannot cast 4-bit integers.


def _proxy_of(op: Builder, x: Value, proxies: Proxies) -> Value:
    return proxies[x] if x in proxies else _as_float(op, x)


def _takes_gradient(y: Value) -> bool:
    return y.dtype is not None and y.dtype.is_floating_point() and y.dtype.bitwidth > 8


def _tie(op: Builder, y: Value, proxy: Value, proxies: Proxies) -> None:
    """Give `y` the gradient of `proxy`."""
    op.like(proxy, y)
    if _takes_gradient(y):
        _redirect_uses(
            y, straight_through(op, y, op.cast_like(proxy, y)), except_in=proxy.producer()
        )
    else:
        proxies[y] = straight_through(op, _as_float(op, y), proxy)


def _redirect_uses(old: Value, new: Value, except_in: Node | None) -> None:
    for node, position in old.uses():
        if node is not except_in and node is not new.producer():
            node.replace_input_with(position, new)
    assert old.graph is not None
    for position, value in enumerate(old.graph.outputs):
        if value is old:
            old.graph.outputs[position] = new
    new.name, old.name = old.name, walk.fresh_name("rounded")
    notes.NAME.set(new, notes.NAME.of(old))


def _block(op: Builder, node: Node, proxies: Proxies, reason: str) -> None:
    """Make the sweep raise an error if a gradient has to pass through this node."""
    operands = [proxies.get(x, x) for x in walk.operands(node)]
    # An int64 result is taken to be a size or an index, unless the quantised data is int64 too.
    results = [y for body in walk.subgraphs(node) for y in body.outputs]
    data_types = {x.dtype for x in (*node.inputs, *results) if x in proxies}
    exempt = {DataType.BOOL, DataType.INT64} - data_types
    for y in node.outputs:
        if not is_tensor(y):  # A scalar proxy carries the refusal to the node that unpacks `y`.
            proxies[y] = blocked(op, op.const(0.0), *operands, reason=reason)
        elif y.name and y.dtype not in exempt:
            proxy = blocked(
                op, y if _takes_gradient(y) else _as_float(op, y), *operands, reason=reason
            )
            _tie(op, y, proxy, proxies)


@operator
def blocked(op: Builder, value: Value, *operands: Value, reason: str) -> Value:
    """Return `value`, marked as depending on `operands` in a way that has no gradient."""
    return value


@register_gradient("Blocked", DOMAIN)
def refuse(op: Builder, node: Node, dy: Value) -> Gradients:
    raise UnsupportedError(
        f"no gradient can pass, since {attribute(node, 'reason')}",
        remedy="Dequantise before this node, or train only what comes after it.",
    )
