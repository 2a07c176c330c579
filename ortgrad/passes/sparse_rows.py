"""Computing a gradient that is zero in most rows on its nonzero rows alone.

A row is a vector along the last axis. The gradient through `max(dim)`, top-k or a selected position
is mostly zero rows, and stays so through the linear, element-wise and normalising layers before it.
Zero times infinity is NaN, so an If keeps the dense form for operands that are not finite.
"""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import DataType, Graph, Node, Value

from ortgrad.graph import notes, walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import expand, rewrite
from ortgrad.graph.values import (
    DOMAIN,
    attribute,
    attributes,
    dims,
    inputs,
    integers,
    produced_by,
    rank,
)
from ortgrad.graph.windows import with_shape
from ortgrad.ops.blocked_sums import unblocked_square_sum
from ortgrad.passes.row_index import RowIndex, known_sizes, row_indices
from ortgrad.passes.simplify import RESHAPES

# A product with fewer multiplications than this takes less time than finding its rows.
LEAST_WORK = 2**22
# If a tensor's sum of squares is below this, even the cubes of its elements are finite.
_BOUND = 1e24
_MASKS = ("KeepWhere", "ReluGrad", "ScaleWhere")
_ACTIVATION_GRADS = ("GeluGrad", "SigmoidGrad", "SiluGrad", "TanhGrad")
_NORMS = ("LayerNormGrad", "RmsNormGrad")
_SUMS = ("Add", "Neg", "Sub", "Sum")


def compact_sparse_rows(graph: Graph) -> None:
    """Rewrite each region that starts at a row-sparse gradient and has an expensive product."""
    op = Builder(graph)
    for source in [node for node in graph if _is_sparse(node)]:
        if known_sizes(op, source.outputs[0]) is None:
            continue
        region = _through_norms(op, source)
        if any(map(_is_expensive, region.nodes)):
            region.replace()
    walk.prune(graph)


def _through_norms(op: Builder, source: Node) -> _Region:
    """The source's region, after expanding each norm gradient that it reaches into its body."""
    while True:
        region = _Region(op, source)
        reached = [n for n in region.followers if n.op_type in _NORMS]
        if not [n for n in reached if n.inputs[0] in region.sparse and rewrite(op, n, expand)]:
            return region


def _is_sparse(node: Node) -> bool:
    """Whether the node is a Spread or a Pad that puts a few rows among rows of zeros."""
    y = node.outputs[0]
    if not produced_by(y, "Spread", "Pad") or y.dtype not in (DataType.FLOAT, DataType.DOUBLE):
        return False
    x = inputs(node)[0]
    if x.shape is None or y.shape is None or rank(y) < 2 or 0 in dims(y):
        return False
    if node.op_type == "Pad":
        axes, mode = integers(node, "axes", 3), attribute(node, "mode", "constant")
        if mode != "constant" or inputs(node, 3)[2] or not isinstance(axes, list):
            return False
    else:
        axes = [attribute(node, "axis")]
    if any(axis % rank(y) == rank(y) - 1 for axis in axes):
        return False
    few, many = dims(x)[axes[0]], dims(y)[axes[0]]
    if isinstance(few, int):
        return not isinstance(many, int) or 2 * few <= many
    return node.op_type == "Spread" and row_indices(node) is not node.inputs[1]


def _is_expensive(node: Node) -> bool:
    if node.op_type not in ("Gemm", "MatMul"):
        return False
    sizes: list[Any] = [*dims(node.outputs[0]), dims(inputs(node)[0])[-1]]
    if attribute(node, "transA"):
        sizes[-1] = dims(inputs(node)[0])[0]
    return not all(isinstance(size, int) for size in sizes) or math.prod(sizes) >= LEAST_WORK


class _Region:
    """The nodes downstream of a row-sparse source that can work on its nonzero rows alone."""

    def __init__(self, op: Builder, source: Node) -> None:
        self.op, self.source = op, source
        self.nodes, self.sparse = [source], {source.outputs[0]}
        # The dense operands that must be finite. True means that the reciprocal must be.
        self.checks: list[tuple[Value, bool]] = []
        # These nodes depend on a result of the region, so they must come after the If.
        self.followers: list[Node] = []
        downstream: set[Value] = set()
        for node in op.graph:
            operands = walk.operands(node)
            if downstream.isdisjoint(operands):
                if self.sparse.isdisjoint(operands):
                    continue
                if (keeps_rows := self._classify(node)) is not None:
                    self.nodes.append(node)
                    (self.sparse if keeps_rows else downstream).update(node.outputs)
                    continue
            self.followers.append(node)
            downstream.update(node.outputs)

    def _classify(self, node: Node) -> bool | None:
        """Whether the result keeps the zero rows, or None if the node needs the dense tensor."""
        kind, y, operands = node.op_type, node.outputs[0], walk.operands(node)
        if node.domain not in ("", DOMAIN) or any(v.shape is None for v in (*operands, y)):
            return None
        if known_sizes(self.op, y) is None:
            return None
        x, flags = operands[0], [value in self.sparse for value in operands]
        if kind in RESHAPES:
            return True if rank(y) > 1 and dims(y)[-1] == dims(x)[-1] else None
        if kind in ("ReduceSum", "ReduceMean"):
            if not isinstance(axes := integers(node, "axes", 1), list):
                return None
            axes, last = sorted(axis % rank(x) for axis in axes), rank(x) - 1
            if axes == [last] and rank(y) == rank(x):
                return True
            return False if kind == "ReduceSum" and axes == list(range(last)) else None
        dense = [value for value in operands if value not in self.sparse]
        if kind in ("Gemm", "MatMul"):
            if flags[0] == flags[1] or rank(operands[1]) != 2:
                return None
            other = operands[flags[0]]
            if attribute(node, "transA"):  # A sum over the rows.
                if attribute(node, "transB") or any(flags[2:]):
                    return None
            elif not flags[0] or not all(flags[2:]):
                return None
            self.checks.append((other, False))
            return not attribute(node, "transA")
        if any(dims(v)[:-1] != dims(y)[:-1] for v in operands if v in self.sparse):
            return None
        if kind in _SUMS:
            return None if dense else True
        if kind == "Mul" or (
            kind in (*_MASKS, *_ACTIVATION_GRADS, "Div") and flags == [True, False]
        ):
            if kind not in _MASKS:
                self.checks += [(value, kind == "Div") for value in dense]
            return True
        return None

    def replace(self) -> None:
        """Replace the region by an If between its compact form and its dense form."""
        op, inside = self.op, set(self.nodes)
        results = [
            y
            for node in self.nodes
            for y in node.outputs
            if y.is_graph_output() or not inside.issuperset(y.consumers())
        ]
        op.source = notes.SOURCE.of(self.source)
        rows = RowIndex(op, self.source)
        quick, exact = op.subgraph(), op.subgraph()
        compact = {self.source.outputs[0]: rows.compact(quick)}
        for node in self.nodes[1:]:
            compact[node.outputs[0]] = self._on_rows(quick, node, rows, compact)
        for y in filter(self.sparse.__contains__, results):
            compact[y] = rows.dense(quick, compact[y], y)
        copies: dict[Value, Value] = {}
        exact.copy(self.nodes, copies)
        choice = op.node(
            "If",
            [op.And(self._is_finite(), rows.are_few())],
            {
                "then_branch": quick.finish(*(compact[y] for y in results)),
                "else_branch": exact.finish(*(copies[y] for y in results)),
            },
            outputs=len(results),
        )
        for old, new in zip(results, choice.outputs, strict=True):
            new.type, new.shape = old.type, old.shape
            new.name, old.name = old.name, new.name
            for user, position in old.uses():
                if user not in inside:
                    user.replace_input_with(position, new)
            for position, output in enumerate(op.graph.outputs):
                if output is old:
                    op.graph.outputs[position] = new
        for node in reversed(self.nodes):
            walk.remove(node)
        op.graph.remove(self.followers)
        op.graph.extend(self.followers)

    def _is_finite(self) -> Value:
        op = self.op
        squares = (
            unblocked_square_sum(op, op.Reciprocal(x) if inverted else x)
            for x, inverted in dict.fromkeys(self.checks)
        )
        return op.Less(op.Sum(*squares), _BOUND)

    def _on_rows(
        self, op: Builder, node: Node, rows: RowIndex, compact: dict[Value, Value]
    ) -> Value:
        kind, y, operands = node.op_type, node.outputs[0], inputs(node)
        if kind in RESHAPES:
            return compact[operands[0]]
        if kind in ("ReduceSum", "ReduceMean"):
            total = op.emit(kind, compact[operands[0]], [1 if y in self.sparse else 0])
            return total if y in self.sparse else op.reshape(total, op.sizes(y))
        if kind not in ("Gemm", "MatMul"):
            operands = [compact.get(x) or rows.take(op, x, y) for x in operands]
        elif attribute(node, "transA"):
            operands[:2] = [compact.get(x) or rows.take(op, x, x) for x in operands[:2]]
        else:
            operands = [compact.get(x, x) for x in operands]
        result = op.node(kind, operands, attributes(node), node.domain).outputs[0]
        result.type, result.shape = y.type, y.shape
        return with_shape(result, [rows.count, op.size(y, -1)]) if y in self.sparse else result
