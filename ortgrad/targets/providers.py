"""Lowering rules that several of ONNX Runtime's execution providers share."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from onnx_ir import DataType, Node, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT
from ortgrad.graph.values import attribute, inputs, produced_by, rank
from ortgrad.ops.activations import exact_sigmoid
from ortgrad.passes.lower import final
from ortgrad.passes.simplify import Rule, permutation


def fused_matmul(dtypes: Container[DataType], op: Builder, node: Node) -> Any:
    """Fold Transposes of the last two axes into a FusedMatMul, which needs no copy for them."""
    operands, flags = inputs(node), {}
    if not all(x.dtype in dtypes and x.shape is not None and rank(x) > 1 for x in operands):
        return None
    for i, x in enumerate(inputs(node)):
        flip, axes = produced_by(x, "Transpose"), list(range(rank(x)))
        if flip and permutation(flip) == [*axes[:-2], *axes[:-3:-1]]:
            operands[i], flags[f"trans{'AB'[i]}"] = inputs(flip)[0], 1
    return final(op.FusedMatMul(*operands, **flags, _domain=MICROSOFT)) if flags else None


def inline_branch(op: Builder, node: Node, name: str) -> list[Value]:
    """Emit one branch of an If, by its attribute's name, so that the host need not wait for it."""
    branch, copies = attribute(node, name), dict[Value, Value]()
    op.copy(branch, copies)
    return [copies[y] for y in branch.outputs]


RULES: dict[str, Rule] = {
    "Sigmoid": lambda op, node: exact_sigmoid(op, inputs(node)[0]),
    "Gate": lambda op, node: final(op.Sigmoid(node.inputs[0])),
}
