"""Rules for the nodes that ONNX Runtime's own CPU kernels run."""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Node

from ortgrad.graph.builder import Builder
from ortgrad.graph.values import attribute, dims, inputs
from ortgrad.passes.simplify import Rule
from ortgrad.targets import providers
from ortgrad.targets.cpu.recurrent import guarded_layer


def _no_terms(op: Builder, node: Node) -> Any:
    """Zeros for a product whose inner axis is empty, such as an empty batch's weight gradient.

    ONNX Runtime 1.19.2 refuses it or leaves it unwritten, and 1.31 still does the latter for a
    vector.
    """
    (a, b, bias), y = inputs(node, 3), node.outputs[0]
    if a.shape is None or y.shape is None or dims(a)[-1 - attribute(node, "transA", 0)] != 0:
        return None
    # The sizes cannot be read from `y`, which is being replaced.
    known = {dim: op.size(x, i) for x in (a, b) for i, dim in enumerate(x.shape or ())}
    sizes: list[Any] = [known.get(dim, op.resolve(dim)) for dim in dims(y)]
    if any(size is None for size in sizes):
        return None
    zeros = op.full(sizes, 0, a.dtype)
    return zeros if bias is None else zeros + bias * attribute(node, "beta", 1)


RULES: dict[str, Rule] = {
    **providers.RULES,
    "Gemm": _no_terms,
    "MatMul": lambda op, n: _no_terms(op, n) or providers.fused_matmul([DataType.FLOAT], op, n),
    "LSTM": guarded_layer,
    "GRU": guarded_layer,
}
