"""Squeeze without axes, whose result has a lower rank whenever a dynamic size is 1.

Exporters declare the rank that their example had, which is false for a batch of one. So either the
ranks after such a Squeeze are left unknown, or the run fails where they would be false.
"""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Graph, Node, Value

from ortgrad.graph import inference, notes, walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.checks import require
from ortgrad.graph.functions import rewrite
from ortgrad.graph.values import dims, dtype, inputs, rank


def dynamic_squeezes(graph: Graph) -> list[Node]:
    """The Squeezes that usually keep a dynamic axis, and drop it only when its size is 1."""
    input_sizes = {size for x in graph.inputs for size in x.shape or ()}
    found = []
    for node in filter(inference.squeezes_dynamic_size, graph.all_nodes()):
        sizes, y = dims(inputs(node)[0]), node.outputs[0]
        if y.shape is not None:
            keeps = rank(y) == len(sizes) - sizes.count(1)
        else:  # With no static 1 to drop, a size that inference has lost is probably the 1.
            keeps = 1 in sizes or all(isinstance(n, int) or n in input_sizes for n in sizes)
        found += [node] * keeps
    return found


def forget_ranks(graph: Graph) -> None:
    """Discard the declared shapes after each such Squeeze, and reshape outputs to match theirs."""
    declared = [y.shape for y in graph.outputs]
    reached = {node.outputs[0] for node in dynamic_squeezes(graph)}
    for node in _inner_first(graph):
        results = (y for body in walk.subgraphs(node) for y in body.outputs)
        if not reached.isdisjoint([*node.inputs, *results]):
            reached.update(node.outputs)
    for value in reached:
        value.shape = None
    inference.infer_graph(graph)
    op = Builder(graph)
    for i, (y, shape) in enumerate(zip(list(graph.outputs), declared, strict=True)):
        sizes = [size if isinstance(size, int) else -1 for size in shape or ()]
        if y.shape is None and shape is not None and (sizes.count(-1) == 1 or {*sizes} <= {1}):
            graph.outputs[i] = _in_place_of(y, op.Reshape(y, sizes))


def _inner_first(graph: Graph) -> list[Node]:
    """Every node, each after those of its subgraphs."""
    nodes = []
    for node in graph:
        nodes += [inner for body in walk.subgraphs(node) for inner in _inner_first(body)]
        nodes.append(node)
    return nodes


def _in_place_of(old: Value, new: Value) -> Value:
    new.name, old.name = old.name, walk.fresh_name("squeezed")
    notes.NAME.set(new, notes.NAME.of(old))
    notes.NAME.set(old, None)
    return new


def keep_dynamic_axes(graph: Graph) -> None:
    """Make each such Squeeze drop only static axes, and fail the run where it would drop more."""
    _rewrite_all(Builder(graph), set(dynamic_squeezes(graph)))
    inference.infer_graph(graph)


def _rewrite_all(op: Builder, squeezes: set[Node]) -> None:
    for node in list(op.graph):
        for body in walk.subgraphs(node):
            _rewrite_all(Builder(body, op), squeezes)
        if node in squeezes:
            rewrite(op, node, _static_squeeze)


def _static_squeeze(op: Builder, node: Node) -> Any:
    x = inputs(node)[0]
    kept = [axis for axis, size in enumerate(dims(x)) if size != 1]
    dropped = [axis for axis, size in enumerate(dims(x)) if size == 1]
    holds = op.Not(op.Equal(op.Gather(op.Shape(x), kept), 1))
    number = op.cast(x, DataType.INT32) if x.dtype == DataType.BOOL else x
    checked = op.cast(require(op, number, holds, "no dynamic size of 1 in a Squeeze"), dtype(x))
    y = op.Squeeze(checked, dropped) if dropped else op.Identity(checked)
    y.name = node.outputs[0].name  # `of` or `wrt` may refer to this name.
    return y
