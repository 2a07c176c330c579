"""Half precision as in PyTorch: stored in 16 bits, computed in float32, and rounded once."""

from __future__ import annotations

from collections.abc import Collection, Container
from typing import Any

from onnx_ir import DataType, Graph, Node, TensorType, Value

from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import rewrite
from ortgrad.graph.values import HALF, attribute, attributes, constant, inputs, produced_by
from ortgrad.passes.simplify import RESHAPES
from ortgrad.passes.widening import cast_or_fold, widen_values

# These operators round nothing, or take their type from an attribute.
EXACT = frozenset((
    *RESHAPES, "Cast", "CastLike", "Concat", "Constant", "ConstantOfShape", "Expand", "EyeLike",
    "Gather", "GatherElements", "GatherND", "Identity", "Insert", "Shape", "Size", "Slice",
    "Split", "Tile", "Transpose",
))  # fmt: skip
# In half precision, these operators give the float32 result, rounded once.
ROUNDED_ONCE = frozenset(("Abs", "Add", "Div", "Max", "Mul", "Neg", "Relu", "Sub", "Where"))


def is_half(value: Value | None) -> bool:
    return value is not None and type(value.type) is TensorType and value.dtype in HALF


def widen(graph: Graph, kept: Container[str] = EXACT) -> None:
    """Compute each node with half-precision operands in float32, unless its operator is `kept`."""
    for body in walk.all_graphs(graph):
        op = Builder(body)
        for node in list(body):
            values = [x for x in (*node.inputs, *node.outputs) if x is not None and x.type]
            only_tensors = all(type(x.type) is TensorType for x in values) and not walk.subgraphs(
                node
            )
            if only_tensors and node.op_type not in kept and any(map(is_half, node.inputs)):
                rewrite(op, node, in_float32)


def in_float32(op: Builder, node: Node) -> list[Value]:
    """A rewrite rule that computes a half-precision node in float32, between casts."""
    return widen_values(op, node, is_half, cast=cast_or_fold)


def narrow(graph: Graph, op_types: Collection[str] = ()) -> None:
    """Drop pairs of casts that undo each other, and the casts around nodes of `op_types`."""

    def rule(op: Builder, cast: Node) -> Any:
        x, to = inputs(cast)[0], DataType(attribute(cast, "to"))
        if to not in HALF or x.dtype != DataType.FLOAT:
            return None
        if original := _as_half(op, x, to):
            return original
        node = produced_by(x, *op_types)
        if node is None or len(x.uses()) > 1 or x.is_graph_output():
            return None
        operands = [_as_half(op, v, to) if v.dtype == x.dtype else v for v in inputs(node)]
        return op.emit(node.op_type, *operands, **attributes(node)) if all(operands) else None

    for body in walk.all_graphs(graph):
        op = Builder(body)
        for node in body:
            if node.op_type == "Cast" and not node.domain:
                rewrite(op, node, rule)
    walk.prune(graph)


def _as_half(op: Builder, x: Value, to: DataType) -> Value | None:
    """`x` in the type `to`, if it was cast from that type or is a scalar that the type holds."""
    if widening := produced_by(x, "Cast"):
        return original if (original := inputs(widening)[0]).dtype == to else None
    data = constant(x)
    if data is None or data.size != 1:
        return None
    rounded = op.const(data, to)
    return rounded if constant(rounded).astype(data.dtype) == data else None  # type: ignore[union-attr]
