"""Keeping quantised weights packed in a session whose graph optimizer is on.

ONNX Runtime folds whatever depends on constants alone as it loads, and keeps the result. The float
copy of a 4-bit weight that backward needs would then stay in memory. So each unpacking gets a
dependency on the value that it is multiplied with, and its result lives only for that product.
"""

from __future__ import annotations

import math

from onnx_ir import DataType, Node, TensorType, Value

from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import inputs, is_float

_SMALL = 4096  # In bytes. A result up to this size may as well be folded.


def defer_unpacking(op: Builder, fixed: set[Value] | None = None) -> None:
    """Defer the unpackings that ortgrad added. `fixed` has the constants of outer graphs."""
    fixed = set() if fixed is None else fixed
    fixed.update(x for x in op.graph.initializers.values() if not x.is_graph_input())
    _dequantize_again(op, fixed)
    waiting: set[Value] = set()
    # An earlier node needs these values, so they cannot wait for a later node.
    read: set[Value] = set()
    for node in list(op.graph):
        for body in walk.subgraphs(node):
            defer_unpacking(Builder(body, op), fixed)
        operands = walk.operands(node)
        varying = [x for x in node.inputs if x is not None and x not in fixed]
        if not varying and not walk.subgraphs(node):
            fixed.update(node.outputs)
            continue
        trigger = next(filter(_is_float_tensor, varying), None)
        for x in filter(fixed.__contains__, operands):
            if trigger and (steps := _unpacking(x, node, read)):
                _defer(op, steps, trigger, waiting)
            read.update(y for step in walk.ancestors([x], stop=read) for y in step.outputs)
    if waiting:
        op.graph.sort()


def _dequantize_again(op: Builder, fixed: set[Value]) -> None:
    """Give backward its own DequantizeLinear, so that forward's float weights can be freed."""
    changed = False
    for node in list(op.graph):
        if node.op_type != "DequantizeLinear" or _is_added(node) or node.inputs[0] not in fixed:
            continue
        uses = [use for use in node.outputs[0].uses() if _is_added(use.node)]
        if uses and _bytes(node.outputs[0]) > _SMALL:
            (copy,), changed = op.copy([node], {}), True
            for consumer, position in uses:
                consumer.replace_input_with(position, copy.outputs[0])
    if changed:
        op.graph.sort()


def _is_added(node: Node) -> bool:
    """Whether ortgrad added the node, as opposed to the user's model having it."""
    return str(node.name).startswith(walk.PREFIX)


def _is_float_tensor(x: Value) -> bool:
    return is_float(x) and type(x.type) is TensorType


def _bytes(x: Value | None) -> float:
    if x is None or x.dtype in (None, DataType.STRING) or not (x.shape and x.shape.is_static()):
        return 0
    return math.prod(x.shape.numpy()) * x.dtype.itemsize


def _unpacking(x: Value, consumer: Node, read: set[Value]) -> list[Node]:
    """The added nodes that compute `x`, in order, if they enlarge a stored tensor."""
    steps: dict[Node, None] = {}
    sources: set[Value] = set()

    def visit(value: Value) -> None:
        node = value.producer()
        added = node is not None and _is_added(node) and node.inputs and value not in read
        if node is None or not added or node.graph is not consumer.graph:
            sources.add(value)
        elif node not in steps:
            for operand in filter(None, node.inputs):
                visit(operand)
            steps[node] = None

    if _bytes(x) > _SMALL:
        visit(x)
    stored = sum(map(_bytes, sources))
    return list(steps) if _SMALL / 8 < stored < _bytes(x) / 1.5 else []


def _defer(op: Builder, steps: list[Node], trigger: Value, waiting: set[Value]) -> None:
    """Make the steps depend on `trigger` at no cost, by joining an empty slice of it to a shape."""
    empty = op.cast(op.Slice(op.Reshape(trigger, [-1]), [0], [0]), DataType.INT64)
    for node in steps:
        if waiting.isdisjoint(node.inputs):
            if max(map(_bytes, node.outputs)) <= _SMALL:
                continue
            # Reshape has no kernel for 4-bit types.
            position, x = next((i, x) for i, x in enumerate(inputs(node)) if _is_whole_bytes(x))
            shape = op.Concat(op.shape(x), empty, axis=0)
            node.replace_input_with(position, op.like(op.Reshape(x, shape, allowzero=1), x))
        waiting.update(node.outputs)


def _is_whole_bytes(x: Value | None) -> bool:
    return x is not None and x.dtype is not None and x.dtype.bitwidth >= 8
