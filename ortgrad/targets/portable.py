"""The target of every exported file: standard operators, the same whatever machine writes them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx_ir import Graph, Node

from ortgrad.graph import notes
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import inputs
from ortgrad.ops.sums import plain
from ortgrad.passes import half
from ortgrad.passes.legalize import legalize
from ortgrad.passes.long_sums import shorten_sums
from ortgrad.passes.lower import lower
from ortgrad.passes.narrow_floats import widen_others
from ortgrad.passes.simplify import Rule, simplify
from ortgrad.targets import baseline
from ortgrad.targets.base import Pass, Target


class Portable(Target):
    name = "portable"

    def passes(self) -> Sequence[Pass]:
        return [Pass("lower", lambda graph: lower(graph, RULES)), Pass("sums", shorten_sums)]


class FromModule(Portable):
    """For a traced module. Its file runs on the CPU of every supported ONNX Runtime.

    `compute_inputs` has the graph make its own sizes and random draws.
    """

    def __init__(self, compute_inputs: Callable[[Graph], object]) -> None:
        self._compute_inputs = compute_inputs

    def passes(self) -> Sequence[Pass]:
        return [
            Pass("simplify", simplify),
            Pass("widen", half.widen),
            Pass("narrow", half.narrow),
            Pass("expand", lower),  # Bodies read the sizes while those are still inputs.
            Pass("simplify bodies", simplify),
            Pass("compute inputs", self._compute_inputs),
            *super().passes(),
            Pass("legalize", lambda graph: legalize(graph, baseline.has_kernel)),
        ]


class FromModel(Portable):
    """For an ONNX model. Its file runs wherever the model ran, so its types stay as they are.

    `narrow` names the operators that the model had in bfloat16 or 8-bit floats.
    """

    def __init__(self, narrow: set[str]) -> None:
        self._narrow = narrow

    def passes(self) -> Sequence[Pass]:
        widen = Pass("widen", lambda graph: widen_others(Builder(graph), self._narrow))
        return [*super().passes(), widen] if self._narrow else super().passes()


def _matmul(op: Builder, node: Node) -> Any:
    """The optimizer fuses a Transpose into the product, and ignores it beside a vector."""
    a, b = inputs(node)
    if a.shape is None or b.shape is None or len(b.shape) != 1 or len(a.shape) < 2:
        return None
    column = op.MatMul(a, op.Unsqueeze(b, [1]))
    return op.Squeeze(plain(column) if notes.PLAIN_SUM.of(node) else column, [-1])


# Forms that ONNX Runtime's graph optimizer, which is on where files run, leaves correct.
RULES: dict[str, Rule] = {"MatMul": _matmul}
