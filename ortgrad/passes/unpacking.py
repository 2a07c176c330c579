"""Keeping packed weights packed in a session whose optimizer is on.

ONNX Runtime computes at load whatever depends on constants alone, and keeps it. Backward's float
copy of a 4-bit weight would then stay in memory. So each unpacking is made to wait for the value
that it is multiplied with, and lasts only as long as that product.
"""

from __future__ import annotations

import math

from onnx_ir import DataType, Node, TensorType, Value

from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import inputs, is_float

_SMALL = 4096  # Bytes that may as well be kept.


def defer_unpacking(op: Builder, fixed: set[Value] | None = None) -> None:
    """The model's own nodes stay as they are. `fixed` has the constants of outer graphs."""
    fixed = set() if fixed is None else fixed
    fixed.update(x for x in op.graph.initializers.values() if not x.is_graph_input())
    _dequantize_again(op, fixed)
    waiting: set[Value] = set()
    read: set[Value] = set()  # An earlier node needs these, so they cannot wait for a later one.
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
    """Backward would otherwise hold on to each weight that forward has dequantised."""
    found = False
    for node in list(op.graph):
        if node.op_type != "DequantizeLinear" or _is_added(node) or node.inputs[0] not in fixed:
            continue
        readers = [use for use in node.outputs[0].uses() if _is_added(use.node)]
        if readers and _bytes(node.outputs[0]) > _SMALL:
            (copy,), found = op.copy([node], {}), True
            for reader, position in readers:
                reader.replace_input_with(position, copy.outputs[0])
    if found:
        op.graph.sort()


def _is_added(node: Node) -> bool:
    return str(node.name).startswith(walk.PREFIX)


def _is_float_tensor(x: Value) -> bool:
    return is_float(x) and type(x.type) is TensorType


def _bytes(x: Value | None) -> float:
    if x is None or x.dtype in (None, DataType.STRING) or not (x.shape and x.shape.is_static()):
        return 0
    return math.prod(x.shape.numpy()) * x.dtype.itemsize


def _unpacking(x: Value, reader: Node, read: set[Value]) -> list[Node]:
    """The added nodes that compute `x`, in order, if they enlarge a stored tensor."""
    steps: dict[Node, None] = {}
    sources: set[Value] = set()

    def visit(value: Value) -> None:
        node = value.producer()
        added = node is not None and _is_added(node) and node.inputs and value not in read
        if node is None or not added or node.graph is not reader.graph:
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
    """An empty slice of the trigger, joined to a shape, ties that shape to the run at no cost."""
    nothing = op.cast(op.Slice(op.Reshape(trigger, [-1]), [0], [0]), DataType.INT64)
    for node in steps:
        if waiting.isdisjoint(node.inputs):
            if max(map(_bytes, node.outputs)) <= _SMALL:
                continue
            # Reshape has no kernel for 4-bit types.
            position, x = next((i, x) for i, x in enumerate(inputs(node)) if _is_whole_bytes(x))
            shape = op.Concat(op.shape(x), nothing, axis=0)
            node.replace_input_with(position, op.like(op.Reshape(x, shape, allowzero=1), x))
        waiting.update(node.outputs)


def _is_whole_bytes(x: Value | None) -> bool:
    return x is not None and x.dtype is not None and x.dtype.bitwidth >= 8
