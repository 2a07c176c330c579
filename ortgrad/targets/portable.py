"""The targets of exported files: standard operators, the same whatever machine writes them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx_ir import Graph, Node

from ortgrad.graph import notes
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import inputs
from ortgrad.ops.blocked_sums import mark_unblocked
from ortgrad.passes import half
from ortgrad.passes.legalize import legalize
from ortgrad.passes.long_sums import shorten_sums
from ortgrad.passes.lower import final, lower
from ortgrad.passes.narrow_floats import widen_others
from ortgrad.passes.simplify import Rule, simplify
from ortgrad.passes.unpacking import defer_unpacking
from ortgrad.targets import baseline
from ortgrad.targets.base import Pass, Target


class Portable(Target):
    name = "portable"

    def passes(self) -> Sequence[Pass]:
        return [Pass("lower", lambda graph: lower(graph, RULES)), Pass("sums", shorten_sums)]


class FromModule(Portable):
    """The target for a traced module. Its file runs on the CPU in every supported ONNX Runtime.

    `compute_inputs` is a pass that makes the graph compute its own sizes and random draws.
    """

    def __init__(self, compute_inputs: Callable[[Graph], object]) -> None:
        self._compute_inputs = compute_inputs

    def passes(self) -> Sequence[Pass]:
        return [
            Pass("simplify", simplify),
            Pass("widen", half.widen),
            Pass("narrow", half.narrow),
            Pass("expand", lower),  # Bodies must read the sizes while they are still inputs.
            Pass("simplify bodies", simplify),
            Pass("compute inputs", self._compute_inputs),
            *super().passes(),
            Pass("legalize", lambda graph: legalize(graph, baseline.has_kernel)),
        ]


class FromModel(Portable):
    """The target for an ONNX model. Its types stay, so its file runs wherever the model ran.

    `narrow` names the operators that the model had in bfloat16 or 8-bit floats.
    """

    def __init__(self, narrow: set[str]) -> None:
        self._narrow = narrow

    def passes(self) -> Sequence[Pass]:
        widen = Pass("widen", lambda graph: widen_others(Builder(graph), self._narrow))
        defer = Pass("defer", lambda graph: defer_unpacking(Builder(graph)))
        return [*super().passes(), *[widen] * bool(self._narrow), defer]


def _matmul(op: Builder, node: Node) -> Any:
    """ONNX Runtime 1.32's optimizer loses the Transpose of a matrix that multiplies a vector."""
    a, b = inputs(node)
    if a.shape is None or b.shape is None or len(b.shape) != 1 or len(a.shape) < 2:
        return None
    column = op.MatMul(a, op.Unsqueeze(b, [1]))
    return op.Squeeze(mark_unblocked(column) if notes.PLAIN_SUM.of(node) else column, [-1])


def _straight_through(op: Builder, node: Node) -> Any:
    """Remove the marker, and give the user's name back to the value that the model computes."""
    value, y = inputs(node)[0], node.outputs[0]
    if y.name == notes.NAME.of(y) and not y.is_graph_output():
        value.name = y.name
    return value


def _slice(op: Builder, node: Node) -> Any:
    """The optimizer of ONNX Runtime 1.32 fails on a Slice that has steps but no axes."""
    x, starts, ends, axes, steps = inputs(node, 5)
    if axes is not None or steps is None:
        return None
    count = starts.shape[0] if starts.shape else None
    axes = list(range(count)) if isinstance(count, int) else op.Range(0, op.Size(starts), 1)
    return op.Slice(x, starts, ends, op.cast_like(axes, starts), steps)


def _expand(op: Builder, node: Node) -> Any:
    """The optimizer of ONNX Runtime 1.32 deletes an Expand from length 1 to length 0."""
    (x, shape), y = inputs(node), node.outputs[0]
    if x.shape is None or y.shape is None:
        return None
    ones = [axis for axis in range(-len(x.shape), 0) if y.shape[axis] == 0 != x.shape[axis]]
    if not ones:
        return None
    emptied = op.Slice(x, [0] * len(ones), [0] * len(ones), ones)
    return final(op.Expand(emptied, shape))


# These rules avoid bugs in ONNX Runtime's graph optimizer, which is on where files run.
RULES: dict[str, Rule] = {
    "Expand": _expand,
    "MatMul": _matmul,
    "Slice": _slice,
    "StraightThrough": _straight_through,
}
