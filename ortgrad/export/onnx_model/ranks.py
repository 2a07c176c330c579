"""Finding the ranks that gradient templates need, in a model that does not declare them."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from ortgrad.graph import inference
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import rewrite
from ortgrad.graph.values import attribute, attributes, inputs, rank
from ortgrad.graph.walk import subgraphs

# How many of an operator's leading inputs have the same rank. None means all of them.
_SAME_RANK = {
    "Conv": 2,
    "ConvTranspose": 2,
    "Concat": None,
    "GatherElements": 2,
    "ScatterElements": 3,
}
_FIXED_RANK = {"DepthToSpace": 4, "SpaceToDepth": 4, "LSTM": 3, "GRU": 3, "RNN": 3, "Gemm": 2}
_PER_CHANNEL = ("BatchNormalization", "InstanceNormalization")


def infer_ranks(graph: Graph) -> None:
    """Infer each unknown rank from a consumer that requires one, or else reshape the operand."""
    settled: set[Value] = set()
    op = Builder(graph)
    while (
        found := {x for node in list(graph.all_nodes()) for x in _imply_ranks(op, node)} - settled
    ):
        settled |= found
        _infer_unknown(graph)
    _reshape_operands(op)


def _reshape_operands(op: Builder) -> None:
    for node in list(op.graph):
        for body in subgraphs(node):
            _reshape_operands(Builder(body, op))
        plain = not node.domain and len(node.outputs) == 1
        if plain and node.inputs and inputs(node)[0] is not None and inputs(node)[0].shape is None:
            rewrite(op, node, _reshaped)


def _infer_unknown(graph: Graph) -> None:
    for node in graph:
        if subgraphs(node) or any(y.shape is None for y in node.outputs):
            known = [y.shape for y in node.outputs]
            inference.infer(node)
            for y, shape in zip(node.outputs, known, strict=True):
                y.shape = y.shape if shape is None else shape


def _with_rank(x: Value, count: int) -> Value:
    x.shape = ir.Shape([inference.unknown() for _ in range(count)])
    return x


def _imply_ranks(op: Builder, node: Node) -> list[Value]:
    """Give the node's inputs of unknown rank the rank that it requires, and return those inputs."""
    tied = [x for x in node.inputs[: _SAME_RANK.get(node.op_type, 1)] if x is not None]
    unknown = [x for x in tied if x.shape is None]
    if node.domain or not unknown:
        return []
    ranks = [rank(x) for x in tied if x.shape is not None]
    ranks += [_FIXED_RANK[node.op_type]] if node.op_type in _FIXED_RANK else []
    for name, others in (("kernel_shape", 2), ("strides", 2), ("perm", 0)):
        if entries := attribute(node, name):
            ranks.append(len(entries) + others)
    return [_with_rank(_local_copy(op, node, x), ranks[0]) for x in unknown] if ranks else []


def _local_copy(op: Builder, node: Node, x: Value) -> Value:
    """Copy an outer value into the node's subgraph, since another branch may need another rank."""
    if node.graph is None or x.graph is node.graph:
        return x
    inner = Builder(node.graph, op)
    inner.cursor = node
    copy = inner.Reshape(x, inner.Shape(x), allowzero=1)
    inner.graph.insert_after(inner.cursor, node)  # Move the node after its new operand.
    for position in (i for i, operand in enumerate(node.inputs) if operand is x):
        node.replace_input_with(position, copy)
    return copy


def _reshaped(op: Builder, node: Node) -> Any:
    """Run the node on a reshaped input of known rank, and reshape its result back."""
    (x, *rest), kind = inputs(node), node.op_type
    ranks = [None if other is None or other.shape is None else rank(other) for other in rest]
    by_rows = kind == "LayerNormalization" and attribute(node, "axis", -1) == -1
    if (kind, ranks) == ("MatMul", [2]) or (by_rows and set(ranks) == {1}):
        inner = op.emit(kind, _with_rank(op.Flatten(x, axis=-1), 2), *rest, **attributes(node))
        shape = op.Concat(op.Shape(x, end=-1), op.Shape(inner, start=1), axis=0)
    elif kind in _PER_CHANNEL:
        inner = op.emit(kind, _by_channel(op, x), *rest, **attributes(node))
        shape = op.Shape(x)
    elif kind in ("GlobalAveragePool", "GlobalMaxPool"):
        inner = op.emit(kind, _by_channel(op, x))
        shape = op.Concat(op.Shape(x, end=2), op.Min(op.Shape(x, start=2), 1), axis=0)
    else:
        return None
    y = op.Reshape(inner, shape, allowzero=1)
    y.name = node.outputs[0].name  # `of` or `wrt` may refer to this name.
    return y


def _by_channel(op: Builder, x: Value) -> Value:
    return _with_rank(op.Reshape(x, [0, 0, -1]), 3)
