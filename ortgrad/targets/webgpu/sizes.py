"""Distinguishing arithmetic on sizes, which belongs on the host, from work on tensors."""

from __future__ import annotations

import math

from onnx_ir import Graph, Node, Value

from ortgrad.graph import walk
from ortgrad.graph.values import is_float
from ortgrad.passes.simplify import RANDOM

_FEW = 64
_MAKE_TENSORS = ("ConstantOfShape", "Expand", "Range", "Tile")


class Sizes:
    """The values that follow from shapes and small constants alone. Add nodes in graph order."""

    def __init__(self, graph: Graph | None = None) -> None:
        self._known: set[Value] = set()
        self.nodes = [node for node in graph.all_nodes() if self.add(node)] if graph else []

    def __contains__(self, value: Value) -> bool:
        stored = value.const_value
        return value in self._known or (stored is not None and stored.size <= _FEW)

    def add(self, node: Node) -> bool:
        """Record the node's results, and return whether it only computes with sizes."""
        computes = not (node.domain or node.op_type in RANDOM or walk.subgraphs(node))
        computes &= node.op_type != "Constant" and all(x in self for x in walk.operands(node))
        computes &= node.op_type not in _MAKE_TENSORS or _is_short(node.outputs[0])
        if computes or node.op_type in ("Shape", "Size"):
            self._known.update(node.outputs)
        return computes


def _is_short(y: Value) -> bool:
    static = y.shape is not None and y.shape.is_static()
    return static and not is_float(y) and math.prod(y.shape.numpy()) <= _FEW  # type: ignore[union-attr]
