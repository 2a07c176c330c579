"""Converting a model from before opset 11 to that opset, with ONNX's version converter."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from ortgrad.errors import UnsupportedError
from ortgrad.graph.values import attribute, inputs, source

OLDEST_OPSET = 11
_REMEDY = f"Export the model in opset {OLDEST_OPSET} or later."


def converted(model: ir.Model) -> ir.Model:
    """The model itself if its opset is new enough, and otherwise a converted copy."""
    version = model.opset_imports.get("", OLDEST_OPSET)
    if version >= OLDEST_OPSET:
        return model
    reason = f"the model is written in opset {version}, and cannot be converted"
    if model.functions:
        raise UnsupportedError(f"{reason} with its local functions", remedy=_REMEDY)
    for node in model.graph.all_nodes():
        if _may_shrink_to_nearest(node):
            raise UnsupportedError(
                "in opset 10, it rounds in a way that later ones cannot", source(node), _REMEDY
            )
        if (node.domain, node.op_type) == ("", "Scan") and version < 9:
            raise UnsupportedError("in opset 8, it has a batch axis", source(node), _REMEDY)
    try:
        proto = onnx.version_converter.convert_version(ir.to_proto(model), OLDEST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise UnsupportedError(f"{reason} ({error})", remedy=_REMEDY) from error
    result = ir.from_proto(proto)
    for node in result.graph.all_nodes():
        # Spell out the rounding of opset 10, which the converter may not do.
        if node.op_type == "Resize" and not node.domain:
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            node.attributes.add(ir.AttrString("nearest_mode", "floor"))
    return result


def _may_shrink_to_nearest(node: ir.Node) -> bool:
    """Whether the node is a nearest-neighbour Resize that may shrink an axis.

    At opset 10, ONNX Runtime rounds up on an axis that shrinks, and down on the others.
    """
    if node.op_type != "Resize" or node.domain or attribute(node, "mode", "nearest") != "nearest":
        return False
    scales = ir.convenience.get_const_tensor(inputs(node)[1])
    return scales is None or bool((scales.numpy() < 1).any())
