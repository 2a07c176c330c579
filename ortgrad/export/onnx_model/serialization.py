"""Converting between `onnx.ModelProto` and `onnx_ir.Model`.

onnx-ir 1.2 has no map type, which the output of scikit-learn's ZipMap needs. That type is removed
on the way in, and is derived from the ZipMap node on the way out.
"""

from __future__ import annotations

from typing import TypeVar

import onnx
import onnx_ir as ir
from onnx import TensorProto, helper

from ortgrad.graph.functions import ML
from ortgrad.graph.values import look_through

Model = TypeVar("Model", onnx.ModelProto, ir.Model)


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    if any(map(_holds_maps, (*proto.graph.output, *proto.graph.value_info))):
        original, proto = proto, onnx.ModelProto()
        proto.CopyFrom(original)
        for value in filter(_holds_maps, (*proto.graph.output, *proto.graph.value_info)):
            value.ClearField("type")
    return ir.from_proto(proto)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.to_proto(model)
    for y, output in zip(model.graph.outputs, proto.graph.output, strict=True):
        node = look_through(y, "Identity").producer()
        if node is not None and (node.domain, node.op_type) == (ML, "ZipMap"):
            named = "classlabels_strings" in node.attributes
            entry = helper.make_map_type_proto(
                TensorProto.STRING if named else TensorProto.INT64,
                helper.make_tensor_type_proto(TensorProto.FLOAT, None),
            )
            output.type.CopyFrom(helper.make_sequence_type_proto(entry))
    return proto


def in_type_of(original: Model, model: ir.Model) -> Model:
    """Return `model` as a proto if the user passed a proto, and unchanged otherwise."""
    return to_proto(model) if isinstance(original, onnx.ModelProto) else model


def _holds_maps(value: onnx.ValueInfoProto) -> bool:
    return value.type.sequence_type.elem_type.HasField("map_type")
