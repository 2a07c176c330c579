"""Deciding what the forward graph saves for the backward graph, and what is computed again."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_ir import Graph, Node, Value

from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import rewrite
from ortgrad.graph.values import DOMAIN, content
from ortgrad.passes.simplify import RESHAPES

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def remove_markers(graph: Graph) -> None:
    """Drop the nodes that only steered the sweep, and with them what they alone kept alive."""
    op = Builder(graph)
    for node in graph:
        if node.domain == DOMAIN and node.op_type in ("StopGradient", "Surrogate", "WithSlopes"):
            rewrite(op, node, lambda op, node: node.inputs[0])
    walk.prune(graph)


def choose_saved(graph: Graph, outputs: Sequence[Value], gradients: Sequence[Value]) -> list[Value]:
    """The values, other than graph inputs, that must pass from forward to backward."""
    forward = walk.ancestors(outputs)
    free = _free_values(graph)
    saved: set[Value] = set()
    seen: set[Value] = set()
    pending = list(gradients)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or value in seen:
            continue
        seen.add(value)
        if node in forward:
            keep = value not in free and not _is_cheap(node, free)
        else:  # A shape is far smaller than the tensor that it is read from.
            keep = node.op_type in ("Shape", "Size") and _made_by(node.inputs[0], forward)
        if keep:
            saved.add(value)
        else:
            pending += walk.operands(node)
    return [value for node in graph for value in node.outputs if value in saved]


def _made_by(value: Value | None, nodes: set[Node]) -> bool:
    return value is not None and value.producer() in nodes


def _free_values(graph: Graph) -> set[Value]:
    """What follows from constants and sizes alone."""
    free = {value for value in graph.inputs if content(value)}
    for node in graph:
        if all(value in free for value in walk.operands(node)):
            free.update(node.outputs)
    return free


def _is_cheap(node: Node, free: set[Value]) -> bool:
    if node.op_type in RESHAPES:  # It shares its input's memory, unless it is a graph's output.
        return True
    if node.op_type == "Silu" and node.domain == DOMAIN:  # Its gradient computes it on the way.
        return any(user.op_type == "SiluGrad" for user in walk.operands(node)[0].consumers())
    inputs_only = all(x in free or x.producer() is None for x in walk.operands(node))
    return inputs_only and node.op_type in _COMPARISONS
