"""Rewriting nodes of opset 11 and later in the opset that the builder writes."""

from __future__ import annotations

from typing import Any

from onnx_ir import Node

from ortgrad.errors import UnsupportedError
from ortgrad.graph import notes
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import as_tuple
from ortgrad.graph.values import attributes, inputs, opset, source

# Attributes that became the second input, and the opset in which they did.
_MOVED = {
    "Squeeze": ("axes", 13),
    "Unsqueeze": ("axes", 13),
    "Split": ("split", 13),
    "ReduceSum": ("axes", 13),
}


def upgrade(op: Builder, node: Node) -> Any:
    """The node's replacement, or None if it means the same in the newer opset."""
    version, op_type = opset(node), node.op_type
    if node.domain or version >= op.opset:
        return None
    operands, settings = inputs(node), attributes(node)
    name, since = _MOVED.get(op_type, ("axes", 18) if op_type.startswith("Reduce") else ("", 0))
    if version < since and name in settings:
        operands.append(settings.pop(name) or None)
    elif op_type == "Split" and version < 18 and inputs(node, 2)[1] is None:
        settings["num_outputs"] = len(node.outputs)
    elif op_type in ("Softmax", "LogSoftmax", "Hardmax") and version < 13:
        rows = op.emit(op_type, op.Flatten(operands[0], axis=settings.get("axis", 1)), axis=1)
        return op.reshape_like(_inheriting_note(node, rows), operands[0])
    elif op_type == "Dropout" and "ratio" in settings:
        del settings["ratio"]  # Before opset 12 there is no training mode.
    elif op_type == "BatchNormalization" and version < 14 and len(node.outputs) > 1:
        raise UnsupportedError("its training mode needs opset 14 or later", source(node))
    elif op_type == "MeanVarianceNormalization" and "axes" not in settings:
        settings["axes"] = [0, 2, 3]  # From opset 18, ONNX's checker needs the default spelt out.
    elif op_type == "Scatter":
        op_type = "ScatterElements"
    elif op_type == "Resize" and version < 13:
        operands = [None if x is not None and x.shape == [0] else x for x in operands]
        if any(operands[3:]):
            operands[2] = None  # Before opset 13, `scales` had to be given, empty, beside `sizes`.
    elif op_type == "RoiAlign" and version < 16:
        settings["coordinate_transformation_mode"] = "output_half_pixel"
    elif op_type == "GridSample" and version < 20:
        settings["mode"] = settings.get("mode", "linear").removeprefix("bi")
    elif op_type == "DFT" and version < 20:
        operands = [*inputs(node, 2), settings.pop("axis", 1)]
    else:
        return None
    return _inheriting_note(
        node, op.emit(op_type, *operands, _outputs=len(node.outputs), **settings)
    )


def _inheriting_note(node: Node, results: Any) -> Any:
    """`results`, after passing the node's `PLAIN_SUM` note on to their producer."""
    notes.PLAIN_SUM.set(as_tuple(results)[0].producer(), notes.PLAIN_SUM.of(node))
    return results
