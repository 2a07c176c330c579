"""Constant folding: computing a node from small constant operands before the graph runs.

Each caller has its own policy for which nodes to fold, and passes those to `fold`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Node, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.values import constant, inputs

MAX_ELEMENTS = 64  # A node with a larger operand is not folded.
RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
_NUMPY: dict[str, Callable[..., Any]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Neg": np.negative, "Not": np.invert,
    "Equal": np.equal, "Less": np.less, "Greater": np.greater, "Where": np.where,
}  # fmt: skip


def fold(op: Builder, node: Node) -> Value | None:
    """A rewrite rule that gives the node's only result as a constant, if it can be computed."""
    if is_output_identity(node):
        return None
    operands = [constant(x) for x in node.inputs if x is not None]
    if any(array is None or array.size > MAX_ELEMENTS for array in operands):
        return None
    function = numpy_function(node) or _reference_function(node, op.opset)
    try:
        with np.errstate(all="ignore"):
            return op.const(np.asarray(function(*operands)), node.outputs[0].dtype)
    except Exception:  # The node stays, so the run computes it or reports the error.
        return None


def is_output_identity(node: Node) -> bool:
    """Whether the node is an Identity that produces a graph output, which folding must keep.

    An output needs a node of its own, so `rewrite` would only add the Identity again.
    """
    return node.op_type == "Identity" and node.outputs[0].is_graph_output()


def numpy_function(node: Node) -> Callable[..., Any] | None:
    """The node as one NumPy call, if it is one. Folding it then needs no slow import."""
    y = node.outputs[0]
    if node.op_type == "Cast" and y.dtype in (DataType.FLOAT, DataType.DOUBLE):
        data = constant(inputs(node)[0])
        return np.asarray if data is not None and data.dtype.kind in "biuf" else None
    if node.op_type in RESHAPES and y.shape is not None and y.shape.is_static():
        shape = y.shape.numpy()
        return lambda data, *_: data.reshape(shape)
    return _NUMPY.get(node.op_type)


def _reference_function(node: Node, version: int) -> Callable[..., Any]:
    """The node as a call of ONNX's reference evaluator."""

    def evaluate(*operands: np.ndarray) -> Any:
        from onnx.reference import ReferenceEvaluator  # It is slow to import.

        names = [str(x.name) for x in node.inputs if x is not None]
        evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": version})
        return evaluator.run(None, dict(zip(names, operands, strict=True)))[0]  # type: ignore[index]

    return evaluate
