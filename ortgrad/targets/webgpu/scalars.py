"""Computing an optimizer's float64 scalars in float32, since WebGPU has no wider type."""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import AttrInt64, DataType, Graph, Node, TensorType, Value

from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import rewrite
from ortgrad.graph.values import constant, inputs, look_through, produced_by, scalar
from ortgrad.targets.webgpu.sizes import Sizes

_DOUBLE = DataType.DOUBLE
_WELL_CONDITIONED = (
    "Add", "Cast", "Div", "Floor", "Greater", "Mul", "Neg", "Pow", "Sqrt", "Sum", "Where",
)  # fmt: skip


def narrow_scalars(graph: Graph) -> None:
    """Narrow each connected group of float64 nodes that has only simple scalar arithmetic.

    That covers SGD, Adam and gradient clipping. Other float64 nodes and tensors stay as they are.
    """
    op, sizes = Builder(graph), Sizes(graph)
    remaining = {node: None for node in graph if any(_is_wide(y, sizes) for y in node.outputs)}
    while remaining:
        component = _component(next(iter(remaining)), sizes)
        remaining = {node: None for node in remaining if node not in component}
        if all(_can_narrow(node, graph, sizes) for node in component):
            _narrow(op, [node for node in graph if node in component], sizes)
    walk.prune(graph)


def _is_wide(value: Value | None, sizes: Sizes) -> bool:
    return value is not None and value.dtype == _DOUBLE and value not in sizes


def _component(first: Node, sizes: Sizes) -> set[Node]:
    """The nodes that are connected to `first` through float64 values."""
    nodes, pending = {first}, [first]
    while pending:
        node = pending.pop()
        for x in (x for x in (*node.inputs, *node.outputs) if x and _is_wide(x, sizes)):
            near = {*x.consumers(), x.producer() or node} - nodes
            nodes |= near
            pending += near
    return nodes


def _can_narrow(node: Node, graph: Graph, sizes: Sizes) -> bool:
    wide = [x for x in (*node.inputs, *node.outputs) if x and x.dtype == _DOUBLE]
    if node.graph is not graph or any(x.is_graph_input() or x.is_graph_output() for x in wide):
        return False
    if node.op_type == "Cast" and (x := inputs(node)[0]).dtype != _DOUBLE:
        # The random bits that `rules.py` draws fit in float32.
        return x.shape == [] or produced_by(x, "RandomBits") is not None
    if any(x in sizes and x.shape != [] for x in wide):
        return False
    return node.op_type in _WELL_CONDITIONED or (
        node.op_type == "Sub" and scalar(node.inputs[0]) == 1
    )


def _narrow(op: Builder, nodes: list[Node], sizes: Sizes) -> None:
    logarithms = {node: _logarithm_of_base(node) for node in nodes}
    for node in nodes:
        for position, x in enumerate(node.inputs):
            if x is not None and x.dtype == _DOUBLE:  # Only constants and sizes are still float64.
                node.replace_input_with(position, _narrowed(op, x))
        for y in (y for y in node.outputs if y.dtype == _DOUBLE):
            y.type = TensorType(DataType.FLOAT)
            if node.op_type == "Cast":
                node.attributes["to"] = AttrInt64("to", DataType.FLOAT)
    for node, logarithm in logarithms.items():
        if logarithm is not None:
            rewrite(op, node, lambda op, node, c=logarithm: _bias_correction(op, node, c))  # type: ignore[misc]


def _narrowed(op: Builder, x: Value) -> Value:
    if (data := constant(x)) is not None:
        return op.const(data, DataType.FLOAT)
    op.cursor = x.producer()
    return op.Cast(x, to=DataType.FLOAT)


def _logarithm_of_base(node: Node) -> float | None:
    """`log(beta)` if the node computes `1 - beta ** step`, and otherwise None."""
    power = (
        produced_by(look_through(inputs(node)[-1], "Identity"), "Pow")
        if node.op_type == "Sub"
        else None
    )
    beta = power and scalar(power.inputs[0])
    return math.log(beta) if beta and 0 < beta < 1 else None


def _bias_correction(op: Builder, node: Node, logarithm: float) -> Any:
    """`1 - beta ** step` as `-expm1(step * log(beta))`, by its series where that would cancel."""
    power = produced_by(look_through(inputs(node)[1], "Identity"), "Pow")
    assert power is not None
    z = op.cast(inputs(power)[1], DataType.FLOAT) * logarithm
    series: Any = -1 / math.factorial(5)
    for term in range(4, 0, -1):
        series = z * series + -1 / math.factorial(term)
    return op.Where(op.Less(op.Abs(z), 0.15), z * series, 1 - op.Exp(z))
